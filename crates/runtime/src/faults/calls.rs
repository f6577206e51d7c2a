//! The findings of checks that are made on the host. Kernels that have already faulted have theirs first.

use std::ops::Range;

use capsan_capability::{Capability, Permissions, Violation};
use capsan_events::{Access, Argument, Check, Finding, Kind, Storage, Tensor};
use capsan_host::blocks::Block;
use capsan_host::report;
use capsan_routines::{Layout, Operand};

use super::{objects, records};
use crate::code::Code;
use crate::context::{Describe, Found, Moment, Object};
use crate::memory::Side;

/// Reports a free that cannot be made.
pub fn bad_free(code: &'static Code, kind: Kind, failed: Check, pointer: u64, object: Option<&Object>, moment: Moment) {
    records::drain_all(code);
    report::folded((kind, moment.stack), 0, || Finding {
        pointer: Some(pointer),
        call: Some(moment.describe()),
        object: object.map(Object::describe),
        ..Finding::new(kind, Some(failed))
    });
}

/// Reports one side of a copy or fill, or an operand of a routine, which a call made or put in a graph.
pub fn bad_copy(code: &'static Code, side: &Side, violation: Violation, found: &Found, moment: Moment) {
    records::drain_all(code);
    report::folded((violation, side.needs, side.operand.map(|it| it.name), moment.call, moment.stack), 0, || {
        let mut finding = Finding {
            access: Some(side.access()),
            call: Some(moment.describe()),
            argument: side.operand.map(describe),
            ..Finding::of_violation(violation)
        };
        if let Found::Object(object, _) = found {
            finding.object = Some(object.describe());
            objects::add_surroundings(code, &mut finding, object);
        }
        finding
    });
}

/// Reports a side that runs out of a block of the host's heap, or else one that needs it after it was `freed`.
pub fn bad_host_copy(side: &Side, block: Block, failed: Check, moment: Moment, freed: Option<Moment>) {
    let kind = if freed.is_some() { Kind::UseAfterFree } else { Kind::OutOfBounds };
    report::folded((Storage::Host, failed, side.needs, moment.stack), 0, || {
        let object = capsan_events::Object::new(Storage::Host, block.base as u64, block.size as u64);
        Finding {
            access: Some(side.access()),
            call: Some(moment.describe()),
            object: Some(capsan_events::Object {
                live: freed.is_none(),
                freed: freed.map(|it| it.describe()),
                ..object
            }),
            ..Finding::new(kind, Some(failed))
        }
    });
}

/// Reports bytes after managed or pinned memory that have changed by the time of its free.
pub fn bad_canary(code: &'static Code, object: &Object, bytes: Range<u64>, moment: Moment) {
    records::drain_all(code);
    report::folded((Check::Canary, moment.stack), 0, || Finding {
        access: Some(Access {
            needs: Permissions::WRITE,
            size: bytes.end - bytes.start,
            address: Some(bytes.start),
            align: 1,
        }),
        call: Some(moment.describe()),
        object: Some(capsan_events::Object { live: true, freed: None, ..object.describe() }),
        ..Finding::new(Kind::OutOfBounds, Some(Check::Canary))
    });
}

/// An operand as an array of its storage, with an axis for its batch if it has one.
fn describe(operand: Operand) -> Argument {
    let (Operand { shape: [rows, columns], diagonals: [below, above], batch, .. }, mut axes) = (operand, Vec::new());
    axes.extend(batch.stride.filter(|_| batch.count > 1).map(|stride| (batch.count, stride)));
    match operand.layout {
        Layout::Strided([down, 0]) if axes.is_empty() => axes.push((rows, down)),
        Layout::Strided([down, across]) => axes.extend([(rows, down), (columns, across)]),
        Layout::Band(leading) => axes.extend([(below + above + 1, 1), (columns, leading)]),
        Layout::Packed => axes.push((rows.saturating_mul(rows + 1) / 2, 1)),
    }
    let ((shape, strides), dtype) = (axes.into_iter().unzip(), operand.element.name().to_owned());
    let tensor = Tensor {
        name: operand.name.to_owned(),
        dtype,
        element_size: operand.element.bytes(),
        shape,
        strides,
        narrows: false,
    };
    Argument { parameter: 0, within: None, pointer: operand.pointer, tensor: Some(tensor) }
}

/// Reports a derivation that asks for more than its parent has.
pub fn widening(code: &'static Code, violation: Violation, parent: &Object, asked: Capability, moment: Moment) {
    records::drain_all(code);
    let missing = Permissions::from_bits(asked.permissions().bits() & !parent.capability().permissions().bits());
    let needs = if violation == Violation::Permission { missing } else { Permissions::READ };
    report::folded((Check::Derivation, violation, moment.stack), 0, || Finding {
        failed: Some(Check::Derivation),
        access: Some(Access { needs, size: asked.length(), address: Some(asked.base), align: 1 }),
        call: Some(moment.describe()),
        object: Some(parent.describe()),
        ..Finding::of_violation(violation)
    });
}
