//! Which memory an instruction touches (ISA 9.7.9, 9.7.13 to 9.7.15).

use crate::{Address, Instruction, Operand, Space};

/// No tensor map has a smaller box.
pub const LEAST_BOX_BYTES: u32 = 16;

/// The memory that one instruction touches.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Touches {
    /// These ranges and no others. Most instructions have none.
    Only(Vec<Access>),
    /// These ranges, and others that the operands do not describe: a wide im2col copy's, or an unknown opcode's.
    More(Vec<Access>),
}

/// One range of memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access {
    /// The index of the operand that holds the address.
    pub operand: usize,
    /// The window that the address is in.
    pub space: Space,
    /// What is done to it.
    pub kind: AccessKind,
    /// How far it reaches.
    pub length: Length,
    /// What the address must be a multiple of.
    pub align: u32,
    /// Which threads take part.
    pub threads: Threads,
}

/// What an access does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AccessKind {
    /// Loads.
    Read,
    /// Stores.
    Write,
    /// Does both, indivisibly.
    Atomic,
}

/// How far an access reaches from its address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Length {
    /// So many bytes.
    Fixed(u32),
    /// The bytes in an operand, which may be 0.
    Operand {
        /// The operand's index.
        index: usize,
        /// The most that the instruction allows, if it has a limit.
        most: Option<u32>,
    },
    /// Of each 16 of the bytes in a 32-bit operand, those whose bits are set in a mask.
    Masked {
        /// The operand's index.
        index: usize,
        /// The mask's.
        mask: usize,
    },
    /// So many bytes, or none if a predicate operand is true.
    Unless {
        /// The predicate's index.
        index: usize,
        /// Bytes.
        bytes: u32,
    },
    /// Rows or columns of a `wmma` matrix.
    Strided {
        /// The index of the operand that gives the stride, in elements.
        index: usize,
        /// How many strides lie between the first row and the last.
        steps: u32,
        /// The bytes of one row.
        row_bytes: u32,
        /// The width of an element.
        element_bits: u32,
    },
    /// A `wgmma` matrix. The operand is a descriptor rather than an address.
    Described(Tile),
    /// The box of the instruction's tensor map.
    Box,
}

/// The shape of a matrix in shared memory that a `wgmma` descriptor points to (ISA 9.7.15.5.1).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tile {
    /// M or N.
    pub rows: u32,
    /// The bytes along K.
    pub depth_bytes: u32,
    /// Whether M or N, rather than K, is the contiguous dimension. Only 16-bit elements allow it.
    pub transposed: bool,
}

/// A tile ends at `leading * LBO + stride * SBO + bytes` from its start, for the descriptor's two byte offsets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TileReach {
    /// How many times the leading byte offset counts.
    pub leading: u32,
    /// How many times the stride byte offset counts.
    pub stride: u32,
    /// The rest.
    pub bytes: u32,
}

/// Which threads of a warp an access belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Threads {
    /// Each thread on its own.
    Each,
    /// The whole warp must execute it together, and so many leading lanes give an address.
    Warp(u32),
    /// Four warps must execute it together.
    Warpgroup,
}

/// The tensor's side of a copy through a tensor map.
#[derive(Clone, Copy, Debug)]
pub struct TensorCopy<'i, 'a> {
    /// The map's generic address.
    pub map: Address<'a>,
    /// Innermost first.
    pub coordinates: &'i [Operand<'a>],
    /// What is done to the tensor.
    pub kind: AccessKind,
    /// What the coordinates mean.
    pub mode: TensorMode<'i, 'a>,
}

/// How a copy picks the elements of its tensor.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TensorMode<'i, 'a> {
    /// The coordinates are the corner of the map's box.
    Tiled,
    /// `gather4` and `scatter4`. They are a column and four rows, each of which is a box.
    FourRows,
    /// They are a channel, the place of a filter from its width outwards, and an image. These offsets, if there are any,
    /// are added to each place of the filter.
    Im2col(&'i [Operand<'a>]),
    /// Any other, such as the wide forms of im2col.
    Other,
}

impl TensorCopy<'_, '_> {
    /// How many of its map's boxes it moves.
    pub fn boxes(&self) -> u32 {
        if self.mode == TensorMode::FourRows { 4 } else { 1 }
    }
}

impl Touches {
    /// The ranges that are known.
    pub fn accesses(&self) -> &[Access] {
        let (Self::Only(accesses) | Self::More(accesses)) = self;
        accesses
    }
}

impl Tile {
    /// The reach of the tile under a descriptor's swizzle mode, its top two bits.
    pub fn reach(self, mode: u32) -> TileReach {
        let width = [16, 128, 64, 32][mode as usize % 4];
        let groups = (self.rows / 8).saturating_sub(1);
        let (leading, stride, last_row) = match (mode % 4, self.transposed) {
            (0, _) => (self.depth_bytes / 16 - 1, groups, 16),
            (_, false) => (self.depth_bytes.div_ceil(width) - 1, groups, self.depth_bytes.min(width)),
            (_, true) => {
                let bytes = self.rows * 2;
                (bytes.div_ceil(width).saturating_sub(1), self.depth_bytes / 16 - 1, bytes.min(width))
            }
        };
        TileReach { leading, stride, bytes: 7 * width + last_row }
    }
}

impl<'a> Instruction<'a> {
    /// The memory that the instruction touches. `is_predicate` tells a predicate operand from a number.
    pub fn touches(&self, is_predicate: impl Fn(&Operand<'_>) -> bool) -> Touches {
        let addressed = |operand: &Operand<'_>| matches!(operand, Operand::Address(_) | Operand::Indexed(_));
        if !self.operands.iter().any(addressed) && self.opcode != "wgmma" && self.opcode != "tcgen05" {
            return Touches::Only(Vec::new());
        }
        let known = match self.opcode {
            "prefetch" if self.has("valid_addr") => Some(vec![fixed(0, self.space(), AccessKind::Read, 1)]),
            // Hints and fences name an address without reading it.
            "prefetch" | "prefetchu" | "applypriority" | "createpolicy" | "fence" => Some(Vec::new()),
            "wgmma" => self.descriptors(),
            "txq" | "suq" => Some(Vec::new()),
            "tex" | "tld4" | "suld" | "sust" | "sured" if self.texture().is_some() => return Touches::Only(Vec::new()),
            "tensormap" if self.has("replace") => Some(vec![fixed(0, self.space(), AccessKind::Write, 128)]),
            "tensormap" if self.has("cp_fenceproxy") => {
                let side = |operand, space, kind| Access {
                    align: 64,
                    threads: Threads::Warp(32),
                    ..fixed(operand, space, kind, 128)
                };
                Some(vec![side(0, Space::Global, AccessKind::Write), side(1, Space::Shared, AccessKind::Read)])
            }
            "tcgen05" if self.modifiers().any(|part| part.starts_with("fence") || part.starts_with("wait")) => {
                Some(Vec::new())
            }
            _ if !self.is_known() => None,
            "ld" | "ldu" => self.plain(1, AccessKind::Read),
            "st" if self.has("bulk") => Some(vec![self.sized(0, self.space(), AccessKind::Write, 1, 8)]),
            "st" => self.store(AccessKind::Write),
            "red" => self.store(AccessKind::Atomic),
            "atom" => self.plain(1, AccessKind::Atomic),
            "multimem" if self.has("ld_reduce") => self.plain(1, AccessKind::Read),
            "multimem" if !self.has("cp") => {
                self.plain(0, if self.has("st") { AccessKind::Write } else { AccessKind::Atomic })
            }
            "ldmatrix" => self.matrix_rows(1, AccessKind::Read),
            "stmatrix" => self.matrix_rows(0, AccessKind::Write),
            "wmma" => self.fragment(),
            "mbarrier" => self.barrier(),
            "cp" if self.has("prefetch") => Some(Vec::new()),
            "cp" if self.has("mbarrier") => self.barrier(),
            "cp" if self.tensor_copy().is_some_and(|copy| copy.mode != TensorMode::Other) => {
                Some(self.shared_side(Length::Box))
            }
            "cp" if self.has("tensor") => return Touches::More(self.shared_side(Length::Fixed(LEAST_BOX_BYTES))),
            "cp" if self.has("bulk") => self.bulk_copy(),
            "cp" => self.copy(is_predicate),
            "discard" => Some(vec![fixed(0, self.space(), AccessKind::Write, 128)]),
            _ => None,
        };
        let is_sound = |access: &Access| match (self.operands.get(access.operand), access.length) {
            (Some(_), Length::Described(_)) => true,
            (Some(Operand::Address(_)), Length::Fixed(_) | Length::Box) => true,
            (
                Some(Operand::Address(_)),
                Length::Operand { index, .. }
                | Length::Unless { index, .. }
                | Length::Strided { index, .. }
                | Length::Masked { index, .. },
            ) => index < self.operands.len(),
            _ => false,
        };
        known.filter(|accesses| accesses.iter().all(is_sound)).map_or(Touches::More(Vec::new()), Touches::Only)
    }

    /// The index of the `mbarrier` operand that an asynchronous operation reports its bytes to.
    pub fn completion_barrier(&self) -> Option<usize> {
        let last = self.operands.iter().rposition(|operand| matches!(operand, Operand::Address(_)));
        last.filter(|_| self.has("mbarrier::complete_tx::bytes"))
    }

    /// Whether a check of its operands may skip it. A tensor load for a pair of blocks may owe its bytes to either's barrier.
    pub fn can_be_left_out(&self) -> bool {
        !(self.has("tensor") && self.has("cta_group::2"))
    }

    /// The texture or surface that the instruction reaches, and what it does to it.
    pub fn texture(&self) -> Option<(&Operand<'a>, AccessKind)> {
        let kind = match self.opcode {
            "tex" | "tld4" | "suld" => AccessKind::Read,
            "sust" => AccessKind::Write,
            "sured" => AccessKind::Atomic,
            _ => return None,
        };
        let parts = self
            .operands
            .iter()
            .find_map(|operand| if let Operand::Indexed(parts) = operand { Some(parts) } else { None });
        Some((parts?.first()?, kind))
    }

    /// The tensor that the instruction loads from, stores to or reduces into.
    pub fn tensor_copy(&self) -> Option<TensorCopy<'_, 'a>> {
        let operands = if self.opcode == "cp" && !self.has("prefetch") { &self.operands[..] } else { &[] };
        let index = operands.iter().position(|operand| matches!(operand, Operand::Indexed(_)))?;
        let Operand::Indexed(parts) = &operands[index] else { return None };
        let (map, rest) = parts.split_first()?;
        let kind = match index {
            0 if self.has("reduce") => AccessKind::Atomic,
            0 => AccessKind::Write,
            _ => AccessKind::Read,
        };
        let coordinates = if let [Operand::Vector(coordinates)] = rest { coordinates } else { rest };
        let named = self.modifiers().find(|part| part.starts_with("im2col") || part.starts_with("tile::"));
        let mode = match (named, coordinates.len(), operands.get(3)) {
            (None, ..) => TensorMode::Tiled,
            (Some("tile::gather4" | "tile::scatter4"), 5, _) => TensorMode::FourRows,
            (Some("im2col_no_offs"), 3..=5, _) => TensorMode::Im2col(&[]),
            (Some("im2col"), rank @ 3..=5, Some(Operand::Vector(offsets))) if offsets.len() == rank - 2 => {
                TensorMode::Im2col(offsets)
            }
            _ => TensorMode::Other,
        };
        Some(TensorCopy { map: Address::of(map)?, coordinates, kind, mode })
    }

    fn plain(&self, operand: usize, kind: AccessKind) -> Option<Vec<Access>> {
        Some(vec![fixed(operand, self.space(), kind, self.ty()?.bytes() * self.vector_len())])
    }

    fn store(&self, kind: AccessKind) -> Option<Vec<Access>> {
        let mut accesses = self.plain(0, kind)?;
        accesses.extend(self.completion(self.space()));
        Some(accesses)
    }

    fn completion(&self, space: Space) -> Option<Access> {
        Some(fixed(self.completion_barrier()?, space, AccessKind::Atomic, 8))
    }

    fn barrier(&self) -> Option<Vec<Access>> {
        let operand = self.operands.iter().position(|operand| matches!(operand, Operand::Address(_)))?;
        Some(vec![fixed(operand, self.space(), AccessKind::Atomic, 8)])
    }

    fn sized(&self, operand: usize, space: Space, kind: AccessKind, index: usize, align: u32) -> Access {
        let length = match self.operands.get(index) {
            Some(&Operand::Int(bytes)) => Length::Fixed(bytes.try_into().unwrap_or(u32::MAX)),
            _ => Length::Operand { index, most: None },
        };
        Access { operand, space, kind, length, align, threads: Threads::Each }
    }

    fn copy(&self, is_predicate: impl Fn(&Operand<'_>) -> bool) -> Option<Vec<Access>> {
        let &Operand::Int(bytes @ (4 | 8 | 16)) = self.operands.get(2)? else { return None };
        let bytes = bytes as u32;
        let has_fourth = self.operands.len() > 3 + usize::from(self.has("L2::cache_hint"));
        let length = match self.operands.get(3).filter(|_| has_fourth) {
            None => Length::Fixed(bytes),
            Some(&Operand::Int(read)) => Length::Fixed(read as u32),
            Some(operand) if is_predicate(operand) => Length::Unless { index: 3, bytes },
            Some(_) => Length::Operand { index: 3, most: Some(bytes) },
        };
        let source = Access { length, ..fixed(1, Space::Global, AccessKind::Read, bytes) };
        Some(vec![fixed(0, Space::Shared, AccessKind::Write, bytes), source])
    }

    fn bulk_copy(&self) -> Option<Vec<Access>> {
        let mut spaces = self.spaces();
        let (to, from) = (spaces.next()?, spaces.next()?);
        let kind = if self.has("reduce") { AccessKind::Atomic } else { AccessKind::Write };
        let mut accesses = vec![self.sized(0, to, kind, 2, 16), self.sized(1, from, AccessKind::Read, 2, 16)];
        if self.has("cp_mask") {
            accesses[0].length = Length::Masked { index: 2, mask: self.operands.len() - 1 };
        }
        accesses.extend(self.completion(to));
        Some(accesses)
    }

    /// What a tensor copy touches in shared memory.
    fn shared_side(&self, length: Length) -> Vec<Access> {
        let loads = matches!(self.operands.first(), Some(Operand::Address(_)));
        let (operand, kind) = if loads { (0, AccessKind::Write) } else { (1, AccessKind::Read) };
        let space = self.spaces().nth(operand).unwrap_or(Space::Shared);
        let tile = Access { length, ..fixed(operand, space, kind, 128) };
        let is_address = matches!(self.operands.get(operand), Some(Operand::Address(_)));
        is_address.then_some(tile).into_iter().chain(self.completion(space)).collect()
    }

    fn matrix_rows(&self, operand: usize, kind: AccessKind) -> Option<Vec<Access>> {
        let matrices = [("x1", 1), ("x2", 2), ("x4", 4)].into_iter().find(|(name, _)| self.has(name))?.1;
        let rows = if self.has("m16n16") { 16 } else { 8 };
        let bytes = if self.has("s4") || self.has("u4") { 8 } else { 16 };
        Some(vec![Access { threads: Threads::Warp(matrices * rows), ..fixed(operand, self.space(), kind, bytes) }])
    }

    fn fragment(&self) -> Option<Vec<Access>> {
        let (m, n, k) = self.shape()?;
        let (rows, columns) = match self.modifiers().find(|part| ["a", "b", "c", "d"].contains(part))? {
            "a" => (m, k),
            "b" => (k, n),
            _ => (m, n),
        };
        let (lines, length) = if self.has("row") { (rows, columns) } else { (columns, rows) };
        let element_bits = self.modifiers().find_map(element_bits)?;
        let (steps, row_bytes) = (lines.checked_sub(1)?, length * element_bits / 8);
        let length = match self.operands.get(2) {
            None => Length::Fixed(lines * row_bytes),
            Some(&Operand::Int(stride)) => {
                let span = u64::from(steps) * u64::from(stride as u32) * u64::from(element_bits) / 8;
                Length::Fixed(u32::try_from(span + u64::from(row_bytes)).ok()?)
            }
            Some(_) => Length::Strided { index: 2, steps, row_bytes, element_bits },
        };
        let (operand, kind) = if self.has("load") { (1, AccessKind::Read) } else { (0, AccessKind::Write) };
        // The ISA asks for more, but programs that give only this much run correctly.
        let align = element_bits.div_ceil(8);
        Some(vec![Access { operand, space: self.space(), kind, length, align, threads: Threads::Warp(32) }])
    }

    fn descriptors(&self) -> Option<Vec<Access>> {
        if !self.has("mma_async") {
            return Some(Vec::new());
        }
        let (m, n, k) = self.shape()?;
        let bits = self.modifiers().filter_map(element_bits).nth(1)?;
        let depth_bytes = Some(k * bits / 8).filter(|&bytes| bytes >= 32)?;
        let a_in_memory = !matches!(self.operands.get(1)?, Operand::Vector(_));
        let flag = |from_end| bits == 16 && self.operands.iter().rev().nth(from_end) == Some(&Operand::Int(1));
        let tile = |operand, rows, depth_bytes, transposed| Access {
            length: Length::Described(Tile { rows, depth_bytes, transposed }),
            threads: Threads::Warpgroup,
            ..fixed(operand, Space::Shared, AccessKind::Read, 16)
        };
        // A sparse A holds half of K.
        let a = a_in_memory.then(|| tile(1, m, 32, flag(1)));
        Some(a.into_iter().chain([tile(2, n, depth_bytes, flag(0))]).collect())
    }

    fn shape(&self) -> Option<(u32, u32, u32)> {
        self.modifiers().find_map(|part| {
            let (m, rest) = part.strip_prefix('m')?.split_once('n')?;
            let (n, k) = rest.split_once('k')?;
            let number = |text: &str| text.parse().ok().filter(|&number| number <= 1024);
            Some((number(m)?, number(n)?, number(k)?))
        })
    }
}

fn fixed(operand: usize, space: Space, kind: AccessKind, bytes: u32) -> Access {
    Access { operand, space, kind, length: Length::Fixed(bytes), align: bytes, threads: Threads::Each }
}

fn element_bits(modifier: &str) -> Option<u32> {
    match modifier {
        "b1" => Some(1),
        "s4" | "u4" => Some(4),
        _ => crate::Type::from_name(modifier).map(crate::Type::bits),
    }
}
