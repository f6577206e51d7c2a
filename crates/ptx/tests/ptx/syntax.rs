use capsan_ptx::*;

use crate::{HEADER, ODDITIES, instructions, kernel, last_function};

#[test]
fn printing_is_a_fixed_point() {
    let printed = parse(ODDITIES).unwrap().to_string();
    assert_eq!(parse(&printed).unwrap().to_string(), printed);
}

#[test]
fn the_way_a_file_is_saved_changes_nothing() {
    let saved = format!("\u{feff}{}\0\0", ODDITIES.replace('\n', "\r\n"));
    assert_eq!(parse(&saved).unwrap().to_string().replace('\r', ""), parse(ODDITIES).unwrap().to_string());
}

#[test]
fn an_outline_parses_to_the_same_items() {
    let outline = Outline::new(ODDITIES).unwrap();
    let items = outline.entries.iter().map(|entry| entry.parse(ODDITIES).unwrap()).collect();
    assert_eq!(Module { header: outline.header, items }, parse(ODDITIES).unwrap());
    let names = |kind| {
        let entries = outline.entries.iter().filter(|entry| entry.kind == kind);
        entries.map(|entry| &ODDITIES[entry.name.clone()]).collect::<Vec<_>>()
    };
    assert_eq!(names(EntryKind::Kernel), ["oddities"]);
    assert_eq!(names(EntryKind::Function), ["leaf", "add", "stop"]);
    assert_eq!(names(EntryKind::Declaration), ["vprintf", "add", "stop", "twin"]);
    assert_eq!(names(EntryKind::Variable)[..3], ["counts", "spare", "grid"]);
}

#[test]
fn an_outline_leaves_mistakes_in_bodies_for_later() {
    let text = format!("{}\n.entry good() {{ ret; }}", kernel("mov.u32 %r1, 1;"));
    let outline = Outline::new(&text).unwrap();
    assert_eq!(outline.entries[0].parse(&text).unwrap_err().line, 5);
    assert!(outline.entries[1].parse(&text).is_ok());
}

#[test]
fn inner_names_hide_outer_ones() {
    let text = kernel(
        ".reg .b32 r<4>;
         { .reg .b32 r1; use r1, r2; { .reg .b32 r<2>; use r1, r3; } use r1; }
         use r1;",
    );
    let module = parse(&text).unwrap();
    let used: Vec<_> = instructions(last_function(&module)).iter().flat_map(|one| one.operands.clone()).collect();
    assert_eq!(used, [4, 2, 6, 3, 4, 1].map(|number| Operand::Reg(Reg(number))));
}

#[test]
fn a_label_is_visible_in_all_of_its_scope() {
    let text = kernel("a: { bra a; bra b; a: } { bra a; } b: bra a;");
    let module = parse(&text).unwrap();
    let targets: Vec<_> = instructions(last_function(&module)).iter().map(|one| one.operands[0].clone()).collect();
    assert_eq!(targets, [1, 2, 0, 0].map(|number| Operand::Label(Label(number))));
}

#[test]
fn constants_are_folded() {
    for (expression, value) in [
        ("1 + 2 * 3 - 4", Operand::Int(3)),
        ("010 + 0x10 + 0b10", Operand::Int(26)),
        ("0xFFFFFFFFFFFFFFFF", Operand::Int(-1)),
        ("-9223372036854775808", Operand::Int(i64::MIN)),
        ("-8 >> 1", Operand::Int(-4)),
        ("(.u64)-8 >> 60", Operand::Int(15)),
        ("-1 < 1U", Operand::Int(0)),
        ("1 | 6 & 3 ^ 8", Operand::Int(11)),
        ("!0 && 7 % 4 == 3 ? WARP_SZ / 2 : 0", Operand::Int(16)),
        ("-0f3F800000", Operand::F32(0xbf80_0000)),
        ("1.5e+1 / 2.", Operand::F64(7.5_f64.to_bits())),
        ("0x1e+1", Operand::Int(31)),
    ] {
        let text = kernel(&format!("use {expression};"));
        assert_eq!(instructions(last_function(&parse(&text).unwrap()))[0].operands, [value], "{expression}");
    }
}

#[test]
fn initialisers_are_flattened() {
    let module = parse(ODDITIES).unwrap();
    let variable = |name| {
        let named = |item: &_| {
            if let Item::Variable(found) = item { Some(found.clone()).filter(|found| found.name == name) } else { None }
        };
        module.items.iter().find_map(named).unwrap()
    };
    assert_eq!(variable("counts").size(), 28);
    assert_eq!(variable("counts").initializer.unwrap(), [1, 16, 8, 3, 5, -1, 14].map(Initial::Int));
    assert_eq!(
        variable("grid").initializer.unwrap()[1..3],
        [Initial::F32(0x3f80_0000), Initial::F64((-0.25_f64).to_bits())]
    );
    let byte = Initial::Address { name: "counts", offset: 8, generic: true, byte: Some(1) };
    assert_eq!(variable("packed").initializer.unwrap()[2..], [byte, Initial::Int(0x12)]);
}

#[test]
fn spaces_may_separate_modifiers() {
    let text = kernel(".reg .b32 r; ld .shared::cta\n .v2 .u32 {r, _}, [r];");
    let module = parse(&text).unwrap();
    let load = instructions(last_function(&module))[0];
    assert_eq!((load.space(), load.vector_len(), load.ty()), (Space::Shared, 2, Some(Type::U32)));
}

#[test]
fn debug_information_is_kept() {
    let module = parse(ODDITIES).unwrap();
    let [.., Item::File { path, .. }, Item::Section { body, .. }] = &module.items[..] else { panic!() };
    assert_eq!(path, "/café/a b.cu");
    let inlined =
        |statement: &_| if let Statement::Location(Location { inlined, .. }) = *statement { inlined } else { None };
    let inlined = last_function(&module).statements().iter().find_map(inlined).unwrap();
    assert_eq!(inlined.at, Position { file: 1, line: 10, column: 3 });
    assert_eq!(DebugStrings::new(body).name(&inlined), Some("hi"));
}

#[test]
fn intermediate_sources_are_passed_over() {
    let sources = ".nv_intermediate_source_section { .code_block { .ir_name: \"tile\" .sourceFileName: 2
        .source_begin\n#loc = } {{ \"\n.source_end\n} }";
    let text = format!("{}{sources} .entry last() {{}}", kernel(".loc 1 2 3\n.loc_intermediate 2 4 5\nret;"));
    let module = parse(&text).unwrap();
    assert_eq!((module.items.len(), last_function(&module).line), (2, 12));
    assert_eq!(Outline::new(&text).unwrap().entries.len(), 2);
}

#[test]
fn errors_give_their_place_and_cause() {
    for (text, message) in [
        (
            String::new(),
            "line 1, column 1: expected `.version`, which begins every PTX module, found the end of the text",
        ),
        (kernel("  mov.u32 %r1,\n 1;"), "line 5, column 11: `%r1` is not a declared register"),
        (kernel(".reg .b32 %r<2>; not.b32 %r1, %r2;"), "line 5, column 31: `%r2` is not a declared register"),
        (kernel("bra nowhere;\nret;"), "line 5, column 5: there is no label `nowhere` in scope"),
        (kernel("{ inner: } bra inner;"), "line 5, column 16: there is no label `inner` in scope"),
        (kernel(".reg .b32 a, a;"), "line 5, column 14: `a` is declared twice in one scope"),
        (kernel("ret"), "line 6, column 1: expected an operand, found `}`"),
        (kernel("use 1 / 0;"), "line 5, column 7: `/` is not defined for these constants"),
        (kernel("/* é"), "line 5, column 1: expected an instruction or `}`, found a comment that is never closed"),
        (
            format!("{HEADER}.entry k() {{ ret;"),
            "line 4, column 18: expected an instruction or `}`, found the end of the text",
        ),
        (
            format!("{HEADER}.global .u8 x[2][] = {{{{1}}}};"),
            "line 4, column 18: expected a positive length, found `]`",
        ),
        (format!("{HEADER}.globl x;"), "line 4, column 1: unknown directive `.globl`"),
        (
            format!("{HEADER}.global .u8 x[1] = {{1, 2}};"),
            "line 4, column 24: the initialiser is longer than its array",
        ),
    ] {
        assert_eq!(parse(&text).unwrap_err().to_string(), message);
    }
}
