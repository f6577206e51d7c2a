//! What the heap asks of a driver.

use capsan_capability::Capability;

use crate::Marks;

/// A piece of physical memory. It can be mapped whole, at any number of addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Handle(pub u64);

/// Why the heap could not serve a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    /// The device is full, with the quarantine given back.
    OutOfMemory,
    /// No zone has room, or none can be reserved. The driver's own allocator may still serve.
    NoAddresses,
    /// The driver's code for any other failure.
    Driver(u32),
}

/// Neighbouring headers to store.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Write {
    /// Where the first goes.
    pub address: u64,
    /// Their values.
    pub headers: Vec<Capability>,
}

/// Why a sweep is made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Urgency {
    /// Addresses have run out.
    Needed,
    /// It only saves mappings, so it is not worth a long wait for the device.
    Optional,
}

/// A point in the device's queued work.
pub trait Fence: Send + Sync {
    /// Whether the work before it has ended. This does not block.
    fn passed(&self) -> bool;
    /// Blocks until it has, if that is possible now. The heap calls this only when memory has run out, and with no lock held.
    fn wait(&self);
}

/// Virtual memory management. Addresses and sizes of mappings are multiples of [`PAGE`](crate::PAGE).
///
/// Only [`Memory::scan`] may wait for kernels or call the heap: the others run under the heap's lock.
pub trait Memory: Send + Sync {
    /// Reserves exactly these addresses, or returns false.
    fn reserve(&self, address: u64, bytes: u64) -> bool;
    /// Takes physical memory on a device.
    fn create(&self, device: u32, bytes: u64) -> Result<Handle, Error>;
    /// Maps all of a handle, with no access yet.
    fn map(&self, address: u64, bytes: u64, handle: Handle) -> Result<(), Error>;
    /// Grants or withdraws the access of some devices to whole mappings.
    fn set_access(&self, address: u64, bytes: u64, devices: &[u32], allowed: bool) -> Result<(), Error>;
    /// Removes whole mappings.
    fn unmap(&self, address: u64, bytes: u64);
    /// Gives physical memory back, once its last mapping is gone.
    fn release(&self, handle: Handle);
    /// Clears mapped memory, and returns when that is done.
    fn zero(&self, device: u32, address: u64, bytes: u64) -> Result<(), Error>;
    /// Stores headers, and returns when that is done. False means that the device has no context, so they must wait.
    fn write(&self, device: u32, writes: &[Write]) -> Result<bool, Error>;
    /// Shows `marks` every word that the program could still use as a pointer. False means that it could not.
    fn scan(&self, marks: &mut Marks, urgency: Urgency) -> bool;
}
