//! What the user's policy leaves each kernel and library call of an object's capability.
//!
//! Only the command can match names and source lines, so it is asked once for each user and kind of object.

use std::sync::atomic::{AtomicBool, Ordering};

use capsan_capability::{Capability, Permissions, extent};
use capsan_events::{Event, Warning};
use capsan_host::report;
use capsan_host::stack::StackId;
use capsan_ledger::Origin;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::Memory;
use crate::context::{Describe, Object};

/// The user, and the object's allocation and name.
type Question = (String, StackId, Option<String>);

/// The command's answers.
#[derive(Default)]
pub struct Policy {
    is_extended: AtomicBool,
    denied: Mutex<FxHashMap<Question, Permissions>>,
}

impl Memory {
    /// Whether anything may be denied.
    #[inline]
    pub fn has_policy(&self) -> bool {
        report::settings().has_policy || self.policy.is_extended.load(Ordering::Relaxed)
    }

    /// Adds entries that the program gives.
    pub fn extend_policy(&self, text: &str) {
        let mut denied = self.policy.denied.lock();
        report::send(Event::Policy(text.to_owned()));
        denied.clear();
        self.policy.is_extended.store(true, Ordering::Relaxed);
    }

    /// The capability that a kernel or call gets for an object, if the policy narrows the one that it would have had.
    pub fn granted(&self, user: &str, object: &Object, whole: Capability) -> Option<Capability> {
        let history = Some(object.history()).filter(|_| self.has_policy())?;
        let key = (user.to_owned(), history.allocated.stack, history.name());
        let ask = || report::sender().ask(Event::Denied(user.to_owned(), Box::new(object.describe())), 1)[0];
        let denied = *self.policy.denied.lock().entry(key).or_insert_with(|| Permissions::from_bits(ask()));
        let kept = Some(Permissions::from_bits(whole.permissions().bits() & !denied.bits()))
            .filter(|&it| it != whole.permissions())?;
        whole.derive(whole.base, whole.length(), kept).ok().map(|narrowed| narrowed.with(extent::NARROWED))
    }

    /// Has coverage say that the policy, if there is one, does not restrict the pointers that a kernel loads.
    pub fn warn_of_loaded_pointers(&self, kernel: &str) {
        if self.has_policy() {
            report::once(Warning::LoadedPointer(kernel.to_owned()));
        }
    }

    /// What a kernel keeps of each object that the policy narrows for it, in order, for the pointers that it loads.
    ///
    /// From now on every kernel searches the tables for those objects, where it would have gone by their headers.
    pub fn restricted(&self, user: &str) -> Vec<Capability> {
        let (mut waiting, mut restricted) = (self.live_objects(), Vec::new());
        while let Some(object) = waiting.pop() {
            let (scopes, blocks): (Vec<_>, Vec<_>) =
                object.history().parts().iter().map(Object::from).partition(|part| part.origin() == Origin::Scope);
            if !blocks.is_empty() {
                waiting.extend(blocks.into_iter().filter(Object::is_live));
                continue;
            }
            // The tables show a scope only if it covers its parent.
            let whole = scopes.iter().find(|scope| scope.size() == object.size()).unwrap_or(&object).capability();
            // A user with no name is denied all that any is, and most objects need no other question.
            let Some(kept) = self.granted("", &object, whole).and_then(|_| self.granted(user, &object, whole)) else {
                continue;
            };
            // It is not marked as narrowed, since a loaded pointer may have come from another object.
            restricted.push(Capability::new(kept.base, kept.length(), kept.permissions()));
            if let (Object::Heap(allocation), Some(heap)) = (&object, self.heap()) {
                heap.subdivide(allocation, true);
            }
        }
        (!restricted.is_empty()).then(|| report::once(Warning::PolicyMargin));
        restricted.sort_unstable_by_key(|kept| (kept.base, kept.extent));
        restricted
    }
}
