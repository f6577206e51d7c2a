//! The program's modules and libraries.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use capsan_cuda_abi::*;
use capsan_events::{Gap, Loss, Token};
use capsan_host::binary::Binary;
use capsan_host::report;
use capsan_image::{Arch, Image};
use capsan_instrument::{ENVIRONMENT, Options};
use parking_lot::Mutex;

use super::program::{self, Program};
use super::{Code, twins};
use crate::context::{Context, Identity, Range, compile};
use crate::driver::fallback::{self, OrLose};
use crate::driver::{self, Forward, Status, current_handle, twice};

/// The largest block that any kernel accepts.
const MOST_THREADS: u32 = 1024;

/// What the program holds a module by.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Handle {
    /// It is in one context.
    Module(CUmodule),
    /// It is in every context that uses it.
    Library(CUlibrary),
}

/// One module or library.
pub struct Module {
    /// The program's handle.
    pub handle: Handle,
    /// The file that it came from.
    pub origin: Option<String>,
    /// The kernels of the twin that was loaded in its place, and that twin's image, which the driver may still read.
    pub whole: Option<(&'static [Identity], Vec<u8>)>,
    /// How many of its kernels have got their twins before being launched.
    pub prepared_early: AtomicUsize,
    code: &'static Code,
    /// Its context, or null for a library.
    context: CUcontext,
    programs: Vec<(Arch, Result<Arc<Program>, Gap>)>,
    residents: Mutex<BTreeMap<CUcontext, Resident>>,
}

/// What a module has in one context.
#[derive(Default)]
struct Resident {
    is_prepared: bool,
    variables: Vec<Arc<Range>>,
    twins: Vec<CUmodule>,
}

/// Where an image comes from.
#[derive(Clone, Copy)]
pub enum Input {
    /// The image itself.
    Memory(*const c_void),
    /// A path.
    File(*const c_char),
}

impl Code {
    /// The module that a handle names.
    pub fn module(&'static self, handle: Handle) -> Option<Arc<Module>> {
        self.modules.lock().get(&handle).cloned()
    }

    /// Forgets what the driver has unloaded along with a context.
    pub fn forget_modules_of(&'static self, context: &Context) {
        let is_alias = |handle: &Handle, module: &Module| {
            *handle != module.handle && module.residents.lock().contains_key(&context.handle)
        };
        let mut modules = self.modules.lock();
        modules.retain(|handle, module| module.context != context.handle && !is_alias(handle, module));
        for module in modules.values() {
            let mut residents = module.residents.lock();
            // A green context's variables are its owner's.
            if let Some(resident) = residents.remove(&context.handle).filter(|_| context.owner != context.handle) {
                residents.entry(context.owner).or_default().variables.extend(resident.variables);
            }
        }
        drop(modules);
        self.forget_functions(|module| module.context == context.handle, Some(context.handle));
    }

    /// Notes a module that the program has loaded, and gives it the twin if that must take its place.
    ///
    /// # Safety
    /// The driver has accepted the input.
    pub unsafe fn module_loaded(&'static self, handle: &mut CUmodule, input: Input, ptxas: &str) {
        let Ok(context) = self.current() else { return };
        // SAFETY: the caller vouches for it.
        let mut module =
            unsafe { Module::read(self, Handle::Module(*handle), context.handle, input, vec![context.arch], ptxas) };
        module.replace_if_needed(|image| {
            let twin = query!(cuModuleLoadData(image.as_ptr().cast()))?;
            usable(Handle::Module(twin)).inspect_err(|_| fallback::release(|| cuda!(cuModuleUnload(twin))))
        });
        if let Handle::Module(registered) = module.register()
            && registered != *handle
        {
            let original = std::mem::replace(handle, registered);
            fallback::release(|| cuda!(cuModuleUnload(original)));
        }
    }

    /// Notes that a module is a library in the current context.
    pub fn alias_module(&'static self, handle: CUmodule, library: Handle) {
        if let (Some(module), Ok(context)) = (self.module(library), current_handle()) {
            module.residents.lock().entry(context).or_default();
            self.modules.lock().insert(Handle::Module(handle), module);
        }
    }

    /// Tracks a variable that the program has asked for. It may hand the address to any kernel.
    pub fn variable_asked_for(&'static self, handle: Handle, name: &CStr) {
        let (Some(module), Ok(context)) = (self.module(handle), self.current()) else { return };
        let is_it = |(other, constant): &(String, bool)| *constant && other.as_bytes() == name.to_bytes();
        let constant = module.program(context.arch).is_ok_and(|program| program.summary.variables.iter().any(is_it));
        module.track(name, constant, &context, &mut module.residents.lock());
    }

    /// Forgets a module, unloads its twins, and has `forward` unload the module itself.
    pub fn unload_module(&'static self, call: &'static str, handle: Handle, forward: impl Forward) -> Status {
        let Some(module) = self.module(handle).filter(|module| module.handle == handle) else { return forward() };
        // Another thread may be given the same handles as soon as the driver has let go of them.
        self.modules.lock().retain(|_, other| !Arc::ptr_eq(other, &module));
        self.forget_functions(|other| std::ptr::eq(other, &*module), None);
        let residents = std::mem::take(&mut *module.residents.lock());
        let moment = self.now(call);
        for (context, resident) in residents {
            resident.variables.iter().for_each(|variable| self.remove_range(variable, moment));
            if let Some(context) = self.known(context) {
                let _entered = context.enter();
                resident.twins.into_iter().for_each(|twin| fallback::release(|| cuda!(cuModuleUnload(twin))));
            }
        }
        forward()
    }
}

impl Module {
    /// The PTX that a device would run.
    pub fn program(&self, arch: Arch) -> Result<Arc<Program>, Gap> {
        self.programs
            .iter()
            .find(|(other, _)| *other == arch)
            .map_or(Err(Gap::UnknownModule), |(_, program)| program.clone())
    }

    /// Tracks the module's variables in a context, which is current. Returns whether that was news.
    pub fn prepare(&self, context: &Context, program: &Program) -> Status<bool> {
        let mut residents = self.residents.lock();
        if residents.entry(context.handle).or_default().is_prepared {
            return Ok(false);
        }
        for (name, constant) in &program.summary.variables {
            CString::new(&**name).into_iter().for_each(|name| self.track(&name, *constant, context, &mut residents));
        }
        if let Some(([first, ..], _)) = self.whole {
            self.fill_environment(self.handle, first, context)?;
        }
        residents.entry(context.handle).or_default().is_prepared = true;
        Ok(true)
    }

    /// Makes a twin that has just been loaded in a context ready to run, and has it unloaded with the module.
    pub fn adopt(&self, twin: CUmodule, identity: &Identity, context: &Context) -> Status {
        self.residents.lock().entry(context.handle).or_default().twins.push(twin);
        self.fill_environment(Handle::Module(twin), identity, context)
    }

    fn fill_environment(&self, holder: Handle, identity: &Identity, context: &Context) -> Status {
        let Some((twin, _)) = identity.tables else { return Ok(()) };
        let named = |holder, name: &str| CString::new(name).map_or(Ok(None), |name| variable(holder, &name));
        // A twin with no checks may have no use for it.
        let Some((address, size)) = named(holder, ENVIRONMENT)? else { return Ok(()) };
        let mut imports =
            twin.imports.iter().map(|name| named(self.handle, name)).collect::<Status<Vec<_>>>()?.into_iter();
        let mut words = twin.environment(context.block, |_| imports.next().flatten().map_or(0, |(address, _)| address));
        words.push(Token::of_launch(identity.number, 0).0);
        words.truncate(size as usize / size_of::<u64>());
        context.write(address, bytemuck::cast_slice(&words))
    }

    /// A library's managed variable is one for all contexts, and outlives each, so it resides in the null context.
    fn track(&self, name: &CStr, constant: bool, context: &Context, residents: &mut BTreeMap<CUcontext, Resident>) {
        let Some(Some((address, size))) = variable(self.handle, name).or_lose(Loss::WildPointers) else { return };
        let is_shared = match self.handle {
            Handle::Library(library) if !constant => {
                let found: Status<u64> = twice(|| query!(cuLibraryGetManaged(&mut 0, library, name.as_ptr())));
                found.is_ok()
            }
            _ => false,
        };
        let (home, owner) = if is_shared { Default::default() } else { (context.handle, context.owner) };
        let tracked = self.code.track_variable(&name.to_string_lossy(), (address, size), constant, owner);
        residents.entry(home).or_default().variables.extend(tracked);
    }

    /// Finds the PTX that each kind of device would run, with these options for its compiler.
    ///
    /// # Safety
    /// The driver has accepted the input.
    pub unsafe fn read(
        code: &'static Code,
        handle: Handle,
        context: CUcontext,
        input: Input,
        arches: Vec<Arch>,
        ptxas: &str,
    ) -> Self {
        let bytes;
        // SAFETY: the caller vouches for the pointers.
        let (image, origin) = unsafe {
            match input {
                Input::Memory(pointer) => {
                    let image = Image::at(pointer).map_err(|error| error.to_string());
                    let holder = image.as_ref().ok().and_then(|image| Binary::at(image.bytes().as_ptr() as usize));
                    holder.iter().for_each(|holder| code.name_static_libraries(holder));
                    (image, holder.map(|binary| binary.path.to_string_lossy().into_owned()))
                }
                Input::File(path) => {
                    let path = OsStr::from_bytes(CStr::from_ptr(path).to_bytes());
                    bytes = std::fs::read(path);
                    let image = bytes.as_ref().map(|bytes| Image::new(bytes)).map_err(|error| error.to_string());
                    (image, Some(path.to_string_lossy().into_owned()))
                }
            }
        };
        let program = |arch| {
            let image = image.as_ref().map_err(|error| Gap::BadImage(error.clone()))?;
            code.inputs_of(image)
                .map_or_else(|| Program::of_image(code, image, arch, ptxas), |it| Program::of_sources(code, it))
        };
        let programs = arches.into_iter().map(|arch| (arch, program(arch))).collect();
        Self {
            handle,
            origin,
            whole: None,
            prepared_early: 0.into(),
            code,
            context,
            programs,
            residents: Mutex::default(),
        }
    }

    /// Function pointers mean something only in their own module, so a module that has any is swapped for its twin.
    pub fn replace_if_needed(&mut self, load: impl Fn(&[u8]) -> Status<Handle>) {
        let needs_whole =
            |(_, program): &&(_, Result<Arc<Program>, _>)| program.as_ref().is_ok_and(|it| it.summary.needs_whole);
        let Some((arch, Ok(program))) = self.programs.iter().find(needs_whole) else { return };
        let replace = || {
            if !self.programs.iter().all(|(_, other)| other.as_ref().is_ok_and(|other| other.is_same(program))) {
                return Err(Gap::NotRewritten(
                    "it calls through pointers, and the devices need different code".to_owned(),
                ));
            }
            if !program.summary.first_kernels.iter().any(|kernel| report::settings().selects(kernel)) {
                return Err(Gap::Filtered);
            }
            // Its kernels cannot run as they were once it has been replaced.
            if let Err(error) = self.code.current()
                && !driver::is_final(error)
            {
                return Err(Gap::NotLoaded(error.to_string()));
            }
            let built = program.build(None, &Options { max_threads: Some(MOST_THREADS), ..twins::base_options() })?;
            let (handle, image) =
                compile::load(self.code, &built.ptx, *arch, &load).map_err(|failure| Gap::NotLoaded(failure.why))?;
            Ok((handle, (built.kernels, image)))
        };
        match program::announced(program.summary.first_kernels.first().map_or("", String::as_str), replace) {
            Ok((handle, whole)) => (self.handle, self.whole) = (handle, Some(whole)),
            Err(gap) => self.programs.iter_mut().for_each(|(_, program)| *program = Err(gap.clone())),
        }
    }

    /// Starts tracking the module, and gives the handle to use for it.
    pub fn register(self) -> Handle {
        let (handle, code) = (self.handle, self.code);
        code.modules.lock().insert(handle, Arc::new(self));
        handle
    }
}

/// Gives back the handle of a twin that is to replace its module, if the driver lets its environment be found.
pub fn usable(twin: Handle) -> Status<Handle> {
    CString::new(ENVIRONMENT).map_or(Ok(None), |name| variable(twin, &name)).map(|_| twin)
}

/// The address and size of a variable in the current context, if it has one of that name.
pub fn variable(holder: Handle, name: &CStr) -> Status<Option<(u64, u64)>> {
    let (mut address, mut size) = (0, 0);
    let (address_at, size_at, name) = (&raw mut address, &raw mut size, name.as_ptr());
    let found = twice(|| match holder {
        Handle::Module(module) => cuda!(cuModuleGetGlobal_v2(address_at, size_at, module, name)),
        Handle::Library(library) => cuda!(cuLibraryGetGlobal(address_at, size_at, library, name))
            .or_else(|error| cuda!(cuLibraryGetManaged(address_at, size_at, library, name)).map_err(|_| error)),
    });
    match found {
        Err(CUresult::NOT_FOUND) => Ok(None),
        found => found.map(|()| Some((address, size as u64))),
    }
}
