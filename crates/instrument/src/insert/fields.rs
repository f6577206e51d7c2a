//! Gives each root the registers that its checks compare with, on demand.
//!
//! What the host or the rewriter knows is fetched where it is used. What the device works out stays from where its root
//! is defined.

use capsan_capability::tag::stack;
use capsan_capability::{Permissions, extent};
use capsan_ptx::{Operand, Space};
use rustc_hash::FxHashMap;

use super::Writer;
use super::code::{Point, compute, decide, emit, memory, named, vector};
use super::helpers::{ALL_PERMISSIONS, frame};
use crate::flow::{At, Definition, Value};
use crate::kernel::{Window, root_words};
use crate::plan::{ArgumentRoots, Coordinates};
use crate::provenance::{Derivation, Root, Static};

/// One number about a root.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Field {
    /// The capability's base, as a generic address.
    Base,
    /// The capability's extent. It is 0 if nobody has looked the pointer up.
    Extent,
    /// For a loose check: how many addresses from the base an access may start at.
    Allowance {
        size: u64,
        needs: Permissions,
    },
    /// For a firm check: the lowest address, and the bytes from there.
    Start(Coordinates),
    Length(Coordinates),
    /// For a firm check: how many addresses from there an access may start at, given a root aligned to `align`.
    Limit {
        coordinates: Coordinates,
        size: u64,
        align: u64,
    },
    /// Its index among the arguments' roots, or -1.
    Index,
}

/// The fields of the roots that the device works out, in one body.
#[derive(Default)]
pub(super) struct Fields<'a> {
    known: FxHashMap<(Value, Field), Operand<'a>>,
    /// The phis whose inputs have yet to write a field into a register.
    open_merges: Vec<(Value, Field, Operand<'a>)>,
}

impl Field {
    fn bits(self) -> u32 {
        match self {
            Self::Start(coordinates) | Self::Length(coordinates) | Self::Limit { coordinates, .. } => {
                coordinates.bits()
            }
            Self::Index => 32,
            _ => 64,
        }
    }
}

impl<'a> Writer<'a, '_> {
    /// The register or constant that holds a field here.
    pub(super) fn field(&mut self, root: &Root<'a>, field: Field) -> Operand<'a> {
        let result = self.demand(root, field);
        // Merges can chain as far as a function is long, so their inputs wait in a queue rather than on the stack.
        while let Some((value, field, incoming)) = self.fields.open_merges.pop() {
            self.connect_merge(value, field, &incoming);
        }
        result
    }

    pub(super) fn capability(&mut self, root: &Root<'a>) -> [Operand<'a>; 2] {
        [Field::Base, Field::Extent].map(|field| self.field(root, field))
    }

    /// Emits the end of the `alloca` blocks that a `stackrestore` gives back.
    pub(super) fn end_allocas(&mut self, at: At) {
        for block in self.routine.allocas_ended_by(at) {
            let (extent, guard) = (self.field(&Root::Value(block), Field::Extent), self.instruction(at).guard);
            emit!(self.code, @guard; "and.b64", extent, extent, !ALL_PERMISSIONS);
            emit!(self.code, @guard; "or.b64", extent, extent, extent::DEAD);
        }
    }

    /// Emits the generic form of a 64-bit address in a space.
    pub(super) fn generic(&mut self, address: Operand<'a>, space: Space) -> Operand<'a> {
        match space {
            Space::Generic | Space::Global => address,
            Space::Local if self.twin.features.tagged => compute!(self.code, 64, "or.b64", address, stack::MARK),
            Space::SharedCluster => self.generic(address, Space::Shared),
            space => compute!(self.code, 64, format!("cvta{}.u64", space.modifier()), address),
        }
    }

    /// Emits the address of a variable of the original module.
    pub(super) fn import(&mut self, index: usize) -> Operand<'a> {
        self.environment_word(index + 1)
    }

    fn demand(&mut self, root: &Root<'a>, field: Field) -> Operand<'a> {
        match (root, field) {
            (&Root::Value(value), _) => self.value_field(value, field),
            (Root::Argument(terms), _) if let Some(index) = self.arguments.find(terms) => {
                self.argument_field(index, field)
            }
            (_, Field::Index) => Operand::Int(-1),
            (&Root::Static(object), _) => self.static_field(object, field),
            _ => Operand::Int(0),
        }
    }

    fn point_of(&self, value: Value) -> Point {
        match *self.routine.flow.values.definition(value) {
            Definition::Instruction { at, .. } => Point::After(at),
            Definition::Phi { block, .. } => Point::Start(block),
            Definition::Undefined | Definition::Parameter(_) => Point::Prologue,
        }
    }

    fn argument_field(&mut self, index: usize, field: Field) -> Operand<'a> {
        let words = ArgumentRoots::root_offset(index);
        let offset = match field {
            Field::Index => return Operand::Int(index as i64),
            Field::Allowance { size, needs } => {
                let extent = self.argument_field(index, Field::Extent);
                return self.allowance(&extent, size, needs);
            }
            Field::Base => words + root_words::BASE,
            Field::Extent => words + root_words::EXTENT,
            Field::Start(_) => words + root_words::START,
            Field::Length(_) => words + root_words::LENGTH,
            Field::Limit { size, align, .. } => {
                let window = Window { root: index as u32, span: 0..size as i64, align, index: None };
                // With no room for it, every access takes the exact check.
                let Some(offset) = self.arguments.window(window) else { return Operand::Int(0) };
                offset
            }
        };
        compute!(self.code, 64, "ld.param.u64", self.appended(offset))
    }

    fn static_field(&mut self, object: Static<'a>, field: Field) -> Operand<'a> {
        let size = self.routine.shape(object).size;
        match field {
            Field::Base | Field::Start(Coordinates::Generic) => self.generic_start(object),
            Field::Start(Coordinates::Native(bits)) => self.native_start(object, bits),
            Field::Length(coordinates) => self.limit(object, 1, coordinates.bits()),
            Field::Limit { coordinates, size, .. } => self.limit(object, size, coordinates.bits()),
            Field::Allowance { size, .. } => self.limit(object, size, 64),
            Field::Extent | Field::Index => {
                let number = self.object_number(object);
                match size {
                    Some(length) => Operand::Int((own_flags(number) | length.min(extent::LENGTH)).cast_signed()),
                    None => compute!(self.code, 64, "or.b64", self.limit(object, 1, 64), own_flags(number)),
                }
            }
        }
    }

    /// How many addresses of an object an access may start at.
    fn limit(&mut self, object: Static<'a>, size: u64, bits: u32) -> Operand<'a> {
        let length = match self.routine.shape(object).size {
            Some(length) => return Operand::Int((length + 1).saturating_sub(size).cast_signed()),
            None if object == Static::AllShared => self.all_shared().1,
            None => compute!(self.code, 32, "mov.u32", Operand::Special("%dynamic_smem_size")),
        };
        let limit = if size == 1 {
            length
        } else {
            compute!(self.code, 32, "max.s32", self.code.plus(length, 1 - size as i64, 32), 0)
        };
        self.code.resize(limit, 32, bits)
    }

    /// An object's address in its own space.
    fn native_start(&mut self, object: Static<'a>, bits: u32) -> Operand<'a> {
        let program = self.routine.program;
        let (start, start_bits) = match object {
            Static::Module(index) => match (&program.variables[index].declaration, program.variables[index].import) {
                (_, Some(import)) => (self.import(import), 64),
                (variable, _) if variable.space == Space::Shared => {
                    (compute!(self.code, 32, "mov.u32", named(variable.name)), 32)
                }
                (variable, _) => (compute!(self.code, 64, "mov.u64", named(variable.name)), 64),
            },
            Static::Whole(var) => (compute!(self.code, 64, "mov.u64", var), 64),
            Static::Part(var, start) => {
                let whole = self.native_start(Static::Whole(var), bits);
                (self.code.plus(whole, start.cast_signed(), bits), bits)
            }
            Static::Reserved(name) => (compute!(self.code, 32, "mov.u32", Operand::Special(name)), 32),
            Static::GridWorkspace => {
                let [low, high] =
                    ["%envreg2", "%envreg1"].map(|half| compute!(self.code, 32, "mov.u32", Operand::Special(half)));
                (compute!(self.code, 64, "mov.b64", vector(&[&low, &high])), 64)
            }
            Static::AllShared => (self.all_shared().0, 32),
        };
        self.code.resize(start, start_bits, bits)
    }

    fn generic_start(&mut self, object: Static<'a>) -> Operand<'a> {
        match (object, self.tagged_frame) {
            (Static::Part(var, start), _) => {
                let whole = self.generic_start(Static::Whole(var));
                self.code.plus(whole, start.cast_signed(), 64)
            }
            (Static::Whole(var), Some((tagged, base))) if var == tagged => Operand::Reg(base),
            _ => {
                let native = self.native_start(object, 64);
                self.generic(native, self.routine.shape(object).space)
            }
        }
    }

    /// The start and length of all the kernel's shared variables together.
    fn all_shared(&mut self) -> (Operand<'a>, Operand<'a>) {
        let (mut low, mut high) = (Operand::Int(i32::MAX.into()), Operand::Int(0));
        for object in self.routine.shared_variables().into_iter().map(Static::Module) {
            let start = self.native_start(object, 32);
            let end = compute!(self.code, 32, "add.s32", start, self.limit(object, 1, 32));
            (low, high) =
                (compute!(self.code, 32, "min.u32", start, low), compute!(self.code, 32, "max.u32", end, high));
        }
        let low = compute!(self.code, 32, "min.u32", low, high);
        (low.clone(), compute!(self.code, 32, "sub.s32", high, low))
    }

    fn value_field(&mut self, value: Value, field: Field) -> Operand<'a> {
        if let Some(known) = self.fields.known.get(&(value, field)) {
            return known.clone();
        }
        let (flow, point, derivation) =
            (self.routine.flow, self.point_of(value), self.routine.provenance.derivation(value));
        // A block that `free` has ended must be looked up afresh.
        let repeats = matches!(derivation, Derivation::Lookup)
            && flow.bits(value) == 64
            && flow.graph.is_in_loop(flow.home(value))
            && !self.twin.features.allocates
            && !self.routine.routine().debug;
        let result = match (derivation, field) {
            (Derivation::Merge(inputs), _) => self.at_point(point, |writer| writer.merge_field(value, &inputs, field)),
            (_, Field::Index) => Operand::Int(-1),
            (Derivation::Alloca, Field::Allowance { .. }) if self.routine.restores_stack() => Operand::Int(0),
            (_, Field::Allowance { size, needs }) => {
                let extent = self.value_field(value, Field::Extent);
                let allowance = self.at_point(if repeats { Point::Found(value) } else { point }, |writer| {
                    writer.allowance(&extent, size, needs)
                });
                if repeats {
                    self.at_point(Point::Prologue, |writer| emit!(writer.code, "mov.b64", allowance, 0));
                }
                allowance
            }
            (derivation, _) => {
                let [base, extent] = self.at_point(point, |writer| writer.derive(value, derivation, repeats));
                self.fields
                    .known
                    .extend([((value, Field::Base), base.clone()), ((value, Field::Extent), extent.clone())]);
                if field == Field::Base { base } else { extent }
            }
        };
        self.fields.known.insert((value, field), result.clone());
        result
    }

    /// Emits the capability of a value that is no merge.
    fn derive(&mut self, value: Value, derivation: Derivation<'a>, repeats: bool) -> [Operand<'a>; 2] {
        let (pointer, bits) = (self.kept(value), self.routine.flow.bits(value));
        match (derivation, self.point_of(value)) {
            (Derivation::Incoming(slot), _) => {
                self.received(memory(self.caller, frame::ARGUMENTS + 16 * slot), &pointer)
            }
            (Derivation::Returned(slot), _) => self.received(memory(self.frame, frame::RESULTS + 16 * slot), &pointer),
            (Derivation::Lookup, point) if bits == 64 => {
                let early = if let Point::After(at) = point { Some(Point::Ahead(at)) } else { None };
                self.look_up(&pointer, repeats.then_some(value), early)
            }
            (Derivation::Pick(added, taken), _) => self.pick(&added, taken.as_ref()),
            (Derivation::Narrow(mark), _) => self.narrow(value, mark, true),
            (Derivation::Permit(mark), _) => self.narrow(value, mark, false),
            (Derivation::Alloca, Point::After(at)) => {
                let (size, number) = (self.kept_operand(at, 1), self.twin.objects.number_alloca(self.routine));
                let [size, pointer] = [size, pointer].map(|word| self.code.resize(word, bits, 64));
                [self.generic(pointer, Space::Local), compute!(self.code, 64, "or.b64", size, own_flags(number))]
            }
            _ => [Operand::Int(0), Operand::Int(0)],
        }
    }

    fn received(&mut self, place: Operand<'a>, pointer: &Operand<'a>) -> [Operand<'a>; 2] {
        let held = [(); 2].map(|()| Operand::Reg(self.code.register(64)));
        emit!(self.code, "ld.local.v2.u64", vector(&[&held[0], &held[1]]), place);
        self.search_if_absent(pointer, &held);
        held
    }

    fn pick(&mut self, added: &[Root<'a>; 2], taken: Option<&Root<'a>>) -> [Operand<'a>; 2] {
        let cancelled = taken.map(|root| self.demand(root, Field::Base));
        let [(first, first_is), (second, second_is)] = added.each_ref().map(|root| {
            let [base, extent] = [Field::Base, Field::Extent].map(|field| self.demand(root, field));
            let mut is_pointer = decide!(
                self.code,
                "setp.ne.u64",
                compute!(self.code, 64, "and.b64", extent, extent::LENGTH | extent::DEAD),
                0
            );
            if let Some(cancelled) = &cancelled {
                is_pointer = decide!(self.code, "setp.ne.and.u64", base, cancelled, is_pointer);
            }
            ([base, extent], is_pointer)
        });
        let [base, extent] =
            [0, 1].map(|half| compute!(self.code, 64, "selp.b64", second[half], first[half], second_is));
        // With both or neither, each access is looked up by its own address.
        let is_one = decide!(self.code, "xor.pred", first_is, second_is);
        [base, extent].map(|half| compute!(self.code, 64, "selp.b64", half, 0, is_one))
    }

    fn narrow(&mut self, value: Value, mark: At, bounds: bool) -> [Operand<'a>; 2] {
        let Some((at, parent)) = self.routine.parent(value) else { return [Operand::Int(0), Operand::Int(0)] };
        let [base, extent] = [Field::Base, Field::Extent].map(|field| self.demand(&parent.root, field));
        let request =
            self.routine.flow.values.writes(mark).next().map_or(Operand::Int(0), |request| self.kept(request));
        let quietly = i64::from(self.routine.member(value).is_some());
        let (length, kept) = if bounds { (request, Operand::Int(-1 - quietly)) } else { (Operand::Int(-1), request) };
        let ([token, frame], code, pointer) = (self.reporter(), self.site_code(at), self.kept(value));
        let result = [(); 2].map(|()| Operand::Reg(self.code.register(64)));
        self.code.call(
            "narrow",
            &[&result[0], &result[1]],
            &[&token, &frame, &code, &pointer, &length, &kept, &base, &extent],
        );
        self.twin.features.searches = true;
        result
    }

    fn merge_field(&mut self, value: Value, inputs: &[(Option<Value>, Root<'a>)], field: Field) -> Operand<'a> {
        let bits = field.bits();
        if let (Point::After(at), [(_, first), (_, second)]) = (self.point_of(value), inputs) {
            return compute!(
                self.code,
                bits,
                format!("selp.b{bits}"),
                self.demand(first, field),
                self.demand(second, field),
                self.kept_operand(at, 3)
            );
        }
        // Each input writes the incoming register when it is defined. The copy outlasts the next input's write.
        let incoming = Operand::Reg(self.code.register(bits));
        self.fields.open_merges.push((value, field, incoming.clone()));
        compute!(self.code, bits, format!("mov.b{bits}"), incoming)
    }

    fn connect_merge(&mut self, value: Value, field: Field, incoming: &Operand<'a>) {
        let Derivation::Merge(mut inputs) = self.routine.provenance.derivation(value) else { return };
        inputs.dedup();
        for (input, root) in inputs {
            let point = input.map_or(Point::Prologue, |input| self.point_of(input));
            self.at_point(point, |writer| {
                emit!(writer.code, format!("mov.b{}", field.bits()), incoming, writer.demand(&root, field))
            });
        }
    }
}

/// The flags in the extent of one of the twin's own objects.
fn own_flags(number: u32) -> u64 {
    ALL_PERMISSIONS | u64::from(if number <= extent::MAX_OBJECT { number } else { 0 }) << extent::OBJECT_SHIFT
}
