//! Damaged and oversized text. `CAPSAN_FUZZ_ROUNDS` makes the search longer.

use capsan_ptx::{DebugStrings, Item, MAX_NESTING, Outline, parse};

use crate::{HEADER, ODDITIES, instructions, kernel, last_function};

#[test]
fn mutated_text_never_panics_and_what_parses_prints() {
    const SPLICES: [&str; 14] =
        ["{", "}", "(", "[", "\"", "\\", "/*", "//", "é", "\0", "4294967295", "0xFFFFFFFFFFFFFFFF", "-", ".reg "];
    let rounds = std::env::var("CAPSAN_FUZZ_ROUNDS").map_or(5000, |rounds| rounds.parse().unwrap());
    let mut random = fastrand::Rng::with_seed(1);
    let mut accepted = 0;
    for _ in 0..rounds {
        let mut bytes = ODDITIES.as_bytes().to_vec();
        for _ in 0..random.usize(1..4) {
            let from = random.usize(..ODDITIES.len() - 20);
            let insert = match random.u8(..3) {
                0 => "",
                1 => SPLICES[random.usize(..SPLICES.len())],
                _ => &ODDITIES[from..from + random.usize(1..20)],
            };
            let at = random.usize(..bytes.len() - 8);
            bytes.splice(at..at + random.usize(..8), insert.bytes());
        }
        accepted += usize::from(exercise(&String::from_utf8_lossy(&bytes)));
    }
    assert!(accepted > rounds / 50, "only {accepted} mutants got through the parser");
}

#[test]
fn truncated_text_never_panics() {
    let accepted = (0..ODDITIES.len()).filter(|&length| exercise(&ODDITIES[..length])).count();
    assert!(accepted < ODDITIES.len() / 10);
}

/// Runs everything that reads text, and says whether it parsed.
fn exercise(text: &str) -> bool {
    let lazy = Outline::new(text).and_then(|outline| outline.entries.iter().map(|entry| entry.parse(text)).collect());
    let Ok(module) = parse(text) else { return false };
    assert_eq!(lazy.as_ref(), Ok(&module.items), "{text}");
    for item in &module.items {
        match item {
            Item::Section { body, .. } => _ = DebugStrings::new(body).get(".debug_str", 1),
            Item::Function(function) => instructions(function).iter().for_each(|one| {
                one.reads(|reg| _ = function.group(reg));
                one.writes(|reg| _ = function.group(reg));
            }),
            _ => {}
        }
    }
    let printed = module.to_string();
    assert_eq!(parse(&printed).map(|again| again.to_string()).as_ref(), Ok(&printed), "{text}");
    true
}

#[test]
fn limits_are_named() {
    let deep = |open: &str| kernel(&format!("use {}", open.repeat(100_000)));
    let names: Vec<_> = (0..1000).map(|number| format!("v{number}")).collect();
    for (text, cause) in [
        (kernel(&"{".repeat(100_000)), "nesting"),
        (deep("{"), "nesting"),
        (deep("["), "nesting"),
        (deep("("), "nesting"),
        (deep("-"), "nesting"),
        (deep("1?"), "nesting"),
        (deep("(.u64)"), "nesting"),
        (format!("{HEADER}.global .u8 x = {}", "0xFF(".repeat(100_000)), "nesting"),
        (format!("{HEADER}.global .u8 x{};", "[1]".repeat(100_000)), "nesting"),
        (kernel(".reg .b32 a<8000000>, b<4294967295>;"), "registers"),
        (format!("{HEADER}.global .u8 {};", names.join(", ")), "names"),
    ] {
        let error = parse(&text).unwrap_err();
        assert!(error.cause.contains(cause) && error.cause.contains("limit"), "{error}");
    }
}

/// Each of these would take minutes if it were quadratic.
#[test]
fn long_functions_parse() {
    const COUNT: usize = 200_000;
    let each = |line: &dyn Fn(usize) -> String| (0..COUNT).map(line).collect::<String>();
    let (open, close) = ("{".repeat(MAX_NESTING - 1), "}".repeat(MAX_NESTING - 1));
    for body in [
        each(&|n| format!("bra l{n};")) + &each(&|n| format!("l{n}:")),
        each(&|n| format!(".reg .b32 r{n}x; not.b32 r{n}x, r0x;")),
        each(&|_| "{ .reg .pred p; l: @p bra l; }".into()),
        format!("{open}{}{close} end:", each(&|_| "bra end;".into())),
    ] {
        let text = kernel(&body);
        assert_eq!(instructions(last_function(&parse(&text).unwrap())).len(), COUNT);
    }
}
