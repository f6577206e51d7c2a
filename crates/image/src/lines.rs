//! The line tables of a cubin: DWARF 2 programs, with NVIDIA's two opcodes for inlined calls.
//!
//! `.debug_line` maps machine code to source lines, and `.nv_debug_line_sass` maps it to lines of PTX.

use std::collections::HashMap;

use crate::cubin::{Cubin, Place};
use crate::error::{Error, Result};
use crate::reader::Reader;

const WHAT: &str = "line table";

const EXTENDED: u8 = 0;
const COPY: u8 = 1;
const ADVANCE_PC: u8 = 2;
const ADVANCE_LINE: u8 = 3;
const SET_FILE: u8 = 4;
const CONST_ADD_PC: u8 = 8;
const FIXED_ADVANCE_PC: u8 = 9;

const END_SEQUENCE: u8 = 1;
const SET_ADDRESS: u8 = 2;
const INLINED_CALL: u8 = 0x90;
const SET_FUNCTION_NAME: u8 = 0x91;

/// All the programs of one section.
#[derive(Default)]
pub(crate) struct LineTable<'a> {
    /// Each as its folder and name.
    pub files: Vec<(&'a [u8], &'a [u8])>,
    pub rows: Vec<Row>,
    /// Indices of rows by place. Of several rows at one place only the last, which is the innermost, is here.
    order: Vec<usize>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Row {
    pub place: Place,
    /// An index of `files`.
    pub file: Option<usize>,
    pub line: u32,
    /// In inlined code, the earlier row of the call.
    pub caller: Option<usize>,
    /// In inlined code, where the function's name is in `.debug_str`.
    pub name: u64,
}

struct Header<'a> {
    instruction_length: u64,
    line_base: i8,
    line_range: u8,
    opcode_base: u8,
    operand_counts: &'a [u8],
    first_file: usize,
    names_base: u64,
}

impl<'a> LineTable<'a> {
    pub fn read(cubin: &Cubin<'a>, name: &str) -> Result<Self> {
        let section = cubin.section(name.as_bytes());
        let relocations = cubin.relocations(name)?;
        let (mut table, mut rest) = (Self::default(), Reader::new(section, WHAT));
        while !rest.is_empty() {
            let length = rest.u32()?;
            let mut program = rest.take(length)?;
            let header = table.header(&mut program)?;
            table.run(&header, program, section, &relocations)?;
        }
        // The linker leaves the rows of dropped functions in no section.
        table.order = (0..table.rows.len()).rev().filter(|&row| table.rows[row].place.section != 0).collect();
        table.order.sort_by_key(|&row| table.rows[row].place);
        table.order.dedup_by_key(|row| table.rows[*row].place);
        Ok(table)
    }

    /// The rows that begin a piece of machine code, in its order.
    pub fn in_order(&self) -> impl Iterator<Item = &Row> {
        self.order.iter().map(|&row| &self.rows[row])
    }

    /// The index of the row that covers a place.
    pub fn find(&self, place: Place) -> Option<usize> {
        let row = self.order[self.order.partition_point(|&row| self.rows[row].place <= place).checked_sub(1)?];
        (self.rows[row].place.section == place.section).then_some(row)
    }

    fn header(&mut self, program: &mut Reader<'a>) -> Result<Header<'a>> {
        let version = program.u16()?;
        if !matches!(version, 2 | 3) {
            return Err(Error::malformed(WHAT, format_args!("DWARF version {version} is not supported")));
        }
        let length = program.u32()?;
        let mut fields = program.take(length)?;
        let [instruction_length, _, line_base, line_range, opcode_base] = *fields.take(5_u8)?.rest else {
            return Err(Error::malformed(WHAT, "its header is too short"));
        };
        let operand_counts = fields.take(opcode_base.saturating_sub(1))?.rest;
        let mut folders = vec![&[][..]];
        while let folder @ [_, ..] = fields.string()? {
            folders.push(folder);
        }
        let first_file = self.files.len();
        while let name @ [_, ..] = fields.string()? {
            let (folder, _time, _size) = (fields.uleb()?, fields.uleb()?, fields.uleb()?);
            self.files.push((folders.get(folder as usize).copied().unwrap_or_default(), name));
        }
        Ok(Header {
            instruction_length: instruction_length.into(),
            line_base: line_base.cast_signed(),
            line_range,
            opcode_base,
            operand_counts,
            first_file,
            // This field is there only if something was inlined.
            names_base: fields.u32().unwrap_or(0).into(),
        })
    }

    fn run(
        &mut self,
        header: &Header,
        mut program: Reader,
        section: &[u8],
        relocations: &HashMap<u64, Place>,
    ) -> Result<()> {
        let file_count = self.files.len();
        let file = |number: u64| {
            (number as usize).checked_sub(1)?.checked_add(header.first_file).filter(|&index| index < file_count)
        };
        let initial = Row { file: file(1), line: 1, ..Row::default() };
        let (mut row, mut sequence) = (initial, self.rows.len());
        while !program.is_empty() {
            match program.u8()? {
                EXTENDED => {
                    let length = program.uleb()?;
                    let mut operands = program.take(length)?;
                    match operands.u8()? {
                        END_SEQUENCE => (row, sequence) = (initial, self.rows.len()),
                        SET_ADDRESS => {
                            let at = operands.rest.as_ptr().addr().wrapping_sub(section.as_ptr().addr());
                            row.place = relocations.get(&(at as u64)).copied().unwrap_or_default();
                            row.advance(operands.u64()?, 1);
                        }
                        INLINED_CALL => {
                            // The call is a row of this sequence, counted from 1.
                            let call = (operands.uleb()? as usize).checked_sub(1);
                            row.caller =
                                call.map(|call| call.saturating_add(sequence)).filter(|&call| call < self.rows.len());
                            row.name = operands.uleb()?.saturating_add(header.names_base);
                        }
                        SET_FUNCTION_NAME => row.name = operands.uleb()?.saturating_add(header.names_base),
                        _ => {}
                    }
                }
                special if special >= header.opcode_base => {
                    let (instructions, lines) = header.steps(special)?;
                    row.advance(instructions, header.instruction_length);
                    row.line = row.line.wrapping_add_signed(lines);
                    self.rows.push(row);
                }
                COPY => self.rows.push(row),
                ADVANCE_PC => row.advance(program.uleb()?, header.instruction_length),
                ADVANCE_LINE => row.line = row.line.wrapping_add_signed(program.sleb()? as i32),
                SET_FILE => row.file = file(program.uleb()?),
                CONST_ADD_PC => row.advance(header.steps(u8::MAX)?.0, header.instruction_length),
                FIXED_ADVANCE_PC => row.advance(program.u16()?.into(), 1),
                other => {
                    for _ in 0..header.operand_counts[usize::from(other.saturating_sub(1))] {
                        program.uleb()?;
                    }
                }
            }
        }
        Ok(())
    }
}

impl Header<'_> {
    /// How many instructions and lines a special opcode advances by.
    fn steps(&self, opcode: u8) -> Result<(u64, i32)> {
        let number = opcode.saturating_sub(self.opcode_base);
        let steps = number.checked_div(self.line_range).zip(number.checked_rem(self.line_range));
        let (instructions, lines) = steps.ok_or_else(|| Error::malformed(WHAT, "its line range is zero"))?;
        Ok((instructions.into(), i32::from(self.line_base).wrapping_add(lines.into())))
    }
}

impl Row {
    fn advance(&mut self, count: u64, unit: u64) {
        self.place.offset = self.place.offset.wrapping_add(count.wrapping_mul(unit));
    }
}
