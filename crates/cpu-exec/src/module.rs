//! Loading and linking.

use capsan_ptx::Space;

use crate::{Counters, Device, Fault, Launch};

/// Why PTX could not be loaded.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LoadError(pub String);

impl std::fmt::Display for LoadError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for LoadError {}

/// A `.global` or `.const` module variable. Both kinds live in ordinary device memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Variable {
    /// The mangled name. Internal variables of different texts may share one.
    pub name: String,
    /// [`Space::Global`] or [`Space::Const`].
    pub space: Space,
    /// Bytes.
    pub size: u64,
    /// Bytes.
    pub alignment: u32,
    /// Whether it is `__managed__`.
    pub managed: bool,
}

/// Linked PTX texts whose variables have no addresses yet.
pub struct Program {}

impl Program {
    /// Reads the declarations of each text and links them. Function bodies are left until a kernel needs them.
    pub fn parse(_texts: Vec<String>) -> Result<Self, LoadError> {
        Err(LoadError("the engine has not landed".into()))
    }

    /// The variables that need device memory.
    pub fn variables(&self) -> &[Variable] {
        &[]
    }

    /// Gives each of [`Program::variables`] its device address.
    pub fn place(self, _addresses: Vec<u64>) -> Module {
        Module {}
    }
}

/// A loaded module. Clones share it.
#[derive(Clone)]
pub struct Module {}

impl Module {
    /// The variables, in the order of [`Program::variables`].
    pub fn variables(&self) -> &[Variable] {
        &[]
    }

    /// The leading bytes of a variable's initial value, with addresses filled in. The rest is zero.
    pub fn initial_bytes(&self, _variable: usize) -> Vec<u8> {
        Vec::new()
    }

    /// The names of the kernels, in order of definition.
    pub fn kernel_names(&self) -> impl Iterator<Item = &str> {
        std::iter::empty()
    }

    /// A kernel by name. This decodes nothing.
    pub fn kernel(&self, _name: &str) -> Option<Kernel> {
        None
    }
}

/// A kernel of a module, which it keeps alive.
#[derive(Clone)]
pub struct Kernel {}

/// Where one argument lies in the parameter buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Parameter {
    /// Bytes from the start.
    pub offset: u32,
    /// Bytes.
    pub size: u32,
}

/// What a kernel needs and allows.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct KernelInfo {
    /// The parameters in order.
    pub parameters: Vec<Parameter>,
    /// The end of the last parameter.
    pub parameter_bytes: u32,
    /// Static shared memory, that of callees included.
    pub shared_bytes: u32,
    /// The local variables of the kernel's own frame.
    pub local_bytes: u32,
    /// `.maxntid`.
    pub max_threads: Option<[u32; 3]>,
    /// `.reqntid`.
    pub required_threads: Option<[u32; 3]>,
    /// `.reqnctapercluster`.
    pub required_cluster: Option<[u32; 3]>,
    /// `.explicitcluster`.
    pub explicit_cluster: bool,
    /// `.maxnreg`.
    pub max_registers: Option<u32>,
    /// The number in `.target`: 90 for `sm_90a`.
    pub architecture: u32,
}

impl Kernel {
    /// The mangled name.
    pub fn name(&self) -> &str {
        ""
    }

    /// Decodes the kernel and its callees, once, and describes it.
    pub fn info(&self) -> Result<&KernelInfo, LoadError> {
        Err(LoadError("the engine has not landed".into()))
    }

    /// Runs the kernel to its end, on this thread and the shared pool. Launches from different threads run at once.
    pub fn launch(&self, _device: &dyn Device, _launch: &Launch) -> Result<Counters, Fault> {
        Ok(Counters::default())
    }
}
