//! The runtime's end of the connection.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::sync::{Mutex, MutexGuard, PoisonError};

use capsan_capability::device::FaultRing;
use rustix::mm::{MapFlags, ProtFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};

use crate::wire::{self, Message};
use crate::{Event, HeapFacts, KernelRuns, Mode};

/// One process's connection to the command. Sending cannot fail: if the command is gone, nobody is left to tell.
pub struct Sender {
    socket: UnixStream,
    /// Mapped for the rest of the process's life.
    shared: usize,
    /// How many counters are in use. The lock also keeps messages whole.
    counters: Mutex<usize>,
}

impl Sender {
    /// Connects to the listener at `address`.
    ///
    /// # Errors
    /// There is no such listener, or the system refused the shared memory.
    pub fn connect(address: &str) -> io::Result<Self> {
        let socket = UnixStream::connect_addr(&SocketAddr::from_abstract_name(address)?)?;
        let memory = rustix::fs::memfd_create("capsan", rustix::fs::MemfdFlags::CLOEXEC)?;
        rustix::fs::ftruncate(&memory, wire::SHARED_BYTES as u64)?;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the system chooses the address, so no other mapping is replaced.
        let shared = unsafe {
            rustix::mm::mmap(std::ptr::null_mut(), wire::SHARED_BYTES, access, MapFlags::SHARED, &memory, 0)
        }?;

        let descriptors = [memory.as_fd()];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&descriptors));
        rustix::net::sendmsg(&socket, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)?;
        Ok(Self { socket, shared: shared as usize, counters: Mutex::new(0) })
    }

    /// Sends an event. Once this returns, the command gets it whatever becomes of the process.
    pub fn send(&self, event: Event) {
        self.write(&self.lock(), &Message::Event(event));
    }

    /// Waits until the command calls [`Listener::resume`](crate::Listener::resume), or is gone.
    pub fn await_resume(&self) {
        let _ = rustix::io::retry_on_intr(|| rustix::io::read(&self.socket, &mut [0]));
    }

    /// Replaces what the command knows of the heap.
    pub fn send_heap(&self, facts: HeapFacts) {
        self.write(&self.lock(), &Message::Heap(facts));
    }

    /// Gives the command a twin in `postcard` form, to explain the records that this process does not live to read.
    pub fn send_twin(&self, first_kernel: u32, tables: &[u8]) {
        self.write(&self.lock(), &Message::Twin { first_kernel, tables });
    }

    /// A new counter of launches. When they run out, the last one is shared.
    pub fn counter(&self, kernel: &str, origin: Option<&str>, mode: Mode) -> &'static AtomicU64 {
        let mut used = self.lock();
        if *used < wire::COUNTERS {
            let runs = KernelRuns { kernel: kernel.to_owned(), origin: origin.map(str::to_owned), mode, launches: 0 };
            self.write(&used, &Message::Counter(runs));
            *used += 1;
        }
        // SAFETY: the counters start the mapping, which is never unmapped, and are only accessed atomically.
        unsafe { &*(self.shared as *const AtomicU64).add(*used - 1) }
    }

    /// Ring number `index` and the bytes of the whole pages that it lies in, if there are that many rings.
    pub fn ring(&self, index: usize) -> Option<(NonNull<FaultRing>, usize)> {
        if index >= wire::RINGS {
            return None;
        }
        self.write(&self.lock(), &Message::Ring(index));
        Some((NonNull::new((self.shared + wire::ring_offset(index)) as *mut FaultRing)?, wire::RING_STRIDE))
    }

    /// The socket, which the child of a `fork` must close so that its parent's end is noticed.
    pub fn descriptor(&self) -> RawFd {
        self.socket.as_raw_fd()
    }

    fn lock(&self) -> MutexGuard<'_, usize> {
        self.counters.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn write(&self, _held: &MutexGuard<usize>, message: &Message) {
        let Ok(mut bytes) = postcard::to_extend(message, vec![0; 4]) else { return };
        let Ok(length) = u32::try_from(bytes.len() - 4) else { return };
        bytes[..4].copy_from_slice(&length.to_le_bytes());
        let mut rest = &bytes[..];
        while !rest.is_empty() {
            match rustix::io::retry_on_intr(|| rustix::net::send(&self.socket, rest, SendFlags::NOSIGNAL)) {
                Ok(sent) => rest = &rest[sent..],
                Err(_) => return,
            }
        }
    }
}
