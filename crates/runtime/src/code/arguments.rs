//! A launch's arguments, their objects, and the parameter that is appended for the twin.

use std::ops::Range;

use capsan_capability::extent;
use capsan_capability::tensor::Tensor;
use capsan_cuda_abi::*;
use capsan_events::Warning;
use capsan_host::report;
use capsan_instrument::{Appended, Kernel, Resolved, RootUse};
use capsan_pools::tensors;

use crate::context::{Context, Found, Object, Passed};
use crate::memory::Memory;

const WORD: usize = size_of::<u64>();
/// No memory that a kernel can reach lies below this.
const LOWEST_ADDRESS: u64 = 1 << 16;
/// An integer below this is not taken for a pointer to the host's own memory.
const LOWEST_HOST_ADDRESS: u64 = 1 << 32;
const ADDRESS_BITS: u32 = 57;

/// The arguments as the program passed them. They last for its call.
#[derive(Clone, Copy)]
pub struct Given {
    parameters: *mut *mut c_void,
    extra: *mut *mut c_void,
}

/// A copy of the arguments. The buffers are reused, so a thread's launches soon stop allocating.
#[derive(Clone, Default)]
pub struct Arguments {
    /// What is known of each root.
    pub roots: Vec<Resolved>,
    /// The object of each root.
    pub objects: Vec<Option<Object>>,
    /// What proofs say of the use of each root.
    pub uses: Vec<RootUse>,
    /// The bit of each root whose object is [crowded](Memory::is_crowded).
    pub crowded: u64,
    /// Room to evaluate a precondition in.
    pub(super) scratch: Vec<Option<i64>>,
    /// The key of the launch's proof.
    pub key: Vec<u64>,
    /// The roots that are tensor maps which the host encoded, by index.
    tensors: Vec<(usize, Tensor)>,
    /// The number of each root's description, if a framework has given any.
    described: Vec<u32>,
    /// The original's parameters, and then the appended one.
    words: Vec<u64>,
    length: usize,
    pointers: Vec<usize>,
}

impl Given {
    /// # Safety
    /// These are `kernelParams` and `extra` for the kernel that they will be read for, and outlive the value.
    pub unsafe fn new(parameters: *mut *mut c_void, extra: *mut *mut c_void) -> Self {
        Self { parameters, extra }
    }

    /// The buffer that `extra` describes.
    fn buffer(&self) -> Option<&[u8]> {
        let (mut next, mut buffer, mut size) = (self.extra, std::ptr::null(), None);
        // SAFETY: `extra` is pairs of a name and a value, ending at a name of 0, and describes a readable buffer.
        unsafe {
            while let Some(&name) = next.as_ref().filter(|name| !name.is_null()) {
                match name as usize as u32 {
                    CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT => buffer = next.add(1).read().cast_const().cast::<u8>(),
                    CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT => size = next.add(1).read().cast::<usize>().as_ref().copied(),
                    _ => return None,
                }
                next = next.add(2);
            }
            size.filter(|_| !buffer.is_null()).map(|size| std::slice::from_raw_parts(buffer, size))
        }
    }
}

impl Arguments {
    /// Copies the arguments. It gives false for those that the driver will refuse.
    #[inline]
    pub fn read(&mut self, parameters: &[Range<u32>], given: Given) -> bool {
        self.length = parameters.last().map_or(0, |last| last.end as usize);
        self.words.clear();
        self.words.resize(self.length.div_ceil(WORD), 0);
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut self.words);
        if given.parameters.is_null() {
            let Some(buffer) = given.buffer() else { return parameters.is_empty() };
            let length = buffer.len().min(self.length);
            bytes[..length].copy_from_slice(&buffer[..length]);
            return true;
        }
        for (index, range) in parameters.iter().enumerate() {
            // SAFETY: the program gives one pointer for each parameter.
            let value = unsafe { given.parameters.add(index).read() }.cast_const().cast::<u8>();
            if value.is_null() {
                return false;
            }
            // SAFETY: that pointer is to as many bytes as the parameter has.
            bytes[range.start as usize..range.end as usize]
                .copy_from_slice(unsafe { std::slice::from_raw_parts(value, range.len()) });
        }
        given.extra.is_null()
    }

    /// The original's parameters.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.words)[..self.length]
    }

    /// The same with the appended parameter, as words.
    pub fn words(&self) -> &[u64] {
        &self.words
    }

    /// Finds the object of each root.
    #[inline]
    pub fn resolve(&mut self, kernel: &Kernel, memory: &'static Memory, context: &Context) {
        self.roots.clear();
        self.objects.clear();
        self.tensors.clear();
        for (index, root) in kernel.roots.iter().enumerate() {
            // A map holds an address and no generation, so one that is kept means whatever is there now.
            let tensor = root.map(self.bytes()).and_then(|map| memory.tensor_of(map));
            if root.is_map() && tensor.is_none_or(|tensor| tensor.rank == 0) {
                report::once(Warning::UnknownMap);
            }
            if let Some(tensor) = tensor {
                let (resolved, object) = resolve(memory, tensor.address, context);
                self.tensors.push((index, tensor));
                self.roots.push(Resolved { box_bytes: tensor.box_bytes, ..resolved });
                self.objects.push(object);
                continue;
            }
            let mut last = (0, None);
            let resolved = root.resolve(self.bytes(), |pointer| {
                let (resolved, object) = resolve(memory, pointer, context);
                last = (pointer, object);
                resolved
            });
            let object = if last.0 == resolved.pointer { last.1 } else { resolve(memory, resolved.pointer, context).1 };
            self.roots.push(resolved);
            self.objects.push(object);
        }
        let is_crowded = |(_, object): &(usize, &Option<Object>)| object.iter().any(|it| memory.is_crowded(it));
        self.crowded = self.objects.iter().enumerate().filter(is_crowded).fold(0, |all, (root, _)| all | bit_of(root));
        self.described.clear();
        tensors::with_given(|given| self.match_tensors(kernel, given));
        self.apply_policy(kernel, memory);
    }

    /// Takes from each root the permissions that the policy denies the kernel.
    #[inline]
    pub fn apply_policy(&mut self, kernel: &Kernel, memory: &Memory) {
        if !memory.has_policy() {
            return;
        }
        for (index, (resolved, object)) in self.roots.iter_mut().zip(&self.objects).enumerate() {
            if let Some(granted) = object.as_ref().and_then(|it| memory.granted(&kernel.name, it, resolved.capability))
            {
                resolved.capability = granted;
                self.crowded &= !bit_of(index);
            }
        }
    }

    /// Finds the tensor of each root, and narrows the root to its view if the user has asked.
    fn match_tensors(&mut self, kernel: &Kernel, given: &[tensors::Given]) {
        let bytes = &bytemuck::cast_slice(&self.words)[..self.length];
        for (index, (root, resolved)) in kernel.roots.iter().zip(&mut self.roots).enumerate() {
            let (pointer, place) = (resolved.pointer, root.place(bytes, resolved.pointer).unwrap_or(0) as usize);
            let same = || given.iter().filter(|tensor| tensor.address == pointer);
            // Tensors that start at one address are told apart by their order.
            let earlier = self.words[..place / WORD].iter().filter(|&&word| word == pointer).count();
            self.described.push(same().take(earlier + 1).last().map_or(0, |tensor| tensor.number as u32));

            let span = same().try_fold(0, |longest, tensor| Some(tensor.span()?.max(longest)));
            let whole = resolved.capability;
            if let Some(span @ 1..) = span.filter(|_| !root.is_map())
                && let Ok(view) = whole.derive(pointer, span, whole.permissions())
                && view.length() < whole.length()
            {
                (resolved.capability, resolved.below) = (view.with(extent::NARROWED), None);
                self.crowded &= !bit_of(index);
            }
        }
    }

    /// What a finding needs to know of each root.
    #[inline]
    pub fn passed(&self, kernel: &Kernel) -> impl ExactSizeIterator<Item = Passed> {
        kernel.roots.iter().zip(&self.roots).enumerate().map(|(index, (root, &Resolved { pointer, .. }))| Passed {
            pointer,
            place: root.place(self.bytes(), pointer).unwrap_or(u32::MAX),
            tensor: self.described.get(index).copied().unwrap_or(0),
        })
    }

    /// Whether no copy through any of the tensor maps can be bad.
    #[inline]
    pub fn tensors_fit(&self, kernel: &Kernel) -> bool {
        self.tensors.iter().all(|(root, tensor)| kernel.roots[*root].holds(tensor, &self.roots[*root]))
    }

    /// Whether some root lies in a pool, but in none of its blocks.
    #[inline]
    pub fn has_pool_bounds(&self) -> bool {
        self.objects.iter().flatten().any(|object| object.history().is_pool())
    }

    /// The objects that were alive when they were found, each with its root's index.
    #[inline]
    pub fn live_objects(&self) -> impl Iterator<Item = (usize, &Object)> {
        let objects = self.objects.iter().enumerate().filter_map(|(index, object)| Some((index, object.as_ref()?)));
        // Another thread may have killed one since, and be waiting to see this use.
        objects.filter(|&(index, _)| !self.roots[index].capability.has(extent::DEAD))
    }

    /// Works out the key of a proof. `shape` is all that it depends on besides the arguments.
    #[inline]
    pub fn make_key(&mut self, kernel: &Kernel, shape: impl Iterator<Item = u64>) {
        self.key.clear();
        self.key.extend(shape);
        kernel.proof_key(&bytemuck::cast_slice(&self.words)[..self.length], &self.roots, |word| self.key.push(word));
    }

    /// Writes the appended parameter.
    #[inline]
    pub fn append(&mut self, kernel: &Kernel, appended: Appended) {
        if let Some(start) = self.append_nothing(kernel) {
            kernel.append(appended, &self.roots, &mut self.words[start..]);
        }
    }

    /// Makes room for the appended parameter, and gives its first word.
    #[inline]
    pub fn append_nothing(&mut self, kernel: &Kernel) -> Option<usize> {
        let start = kernel.appended_at? as usize / WORD;
        self.words.truncate(start);
        self.words.resize(start + kernel.appended_words(), 0);
        Some(start)
    }

    /// The `kernelParams` for a launch, which last until the arguments next change.
    #[inline]
    pub fn pointers(&mut self, kernel: &Kernel, with_appended: bool) -> *mut *mut c_void {
        let base = self.words.as_mut_ptr() as usize;
        let offsets =
            kernel.parameters.iter().map(|range| range.start).chain(kernel.appended_at.filter(|_| with_appended));
        self.pointers.clear();
        self.pointers.extend(offsets.map(|offset| base + offset as usize));
        if self.pointers.is_empty() { std::ptr::null_mut() } else { self.pointers.as_mut_ptr().cast() }
    }
}

/// The bit of a root. The last stands for all later roots too.
pub fn bit_of(root: usize) -> u64 {
    1 << root.min(63)
}

/// What is known of a value that may be a pointer.
#[inline]
pub fn resolve(memory: &'static Memory, pointer: u64, context: &Context) -> (Resolved, Option<Object>) {
    match memory.ledger.find(pointer) {
        Found::Object(object, below) => {
            (Resolved { capability: object.capability(), below, pointer, box_bytes: 0 }, Some(object))
        }
        Found::Foreign if pointer >= LOWEST_ADDRESS && pointer >> ADDRESS_BITS == 0 => {
            (ask_driver(memory, pointer, context), None)
        }
        _ => (Resolved { pointer, ..Resolved::default() }, None),
    }
}

#[cold]
fn ask_driver(memory: &'static Memory, pointer: u64, context: &Context) -> Resolved {
    let unknown = Resolved { pointer, ..Resolved::default() };
    // Only the device knows whether such a block will still be live when the kernel runs.
    if context.malloc_block(pointer).is_some() {
        return unknown;
    }
    match memory.admit_range(pointer) {
        Some(capability) => Resolved { capability, ..unknown },
        None if context.host_memory_legal && pointer >= LOWEST_HOST_ADDRESS => Resolved::unbounded(pointer),
        None => unknown,
    }
}
