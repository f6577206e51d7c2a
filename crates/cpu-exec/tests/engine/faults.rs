//! What ends a launch, and what does not.

use capsan_cpu_exec::FaultKind;

use crate::support::{Machine, results, text};

#[track_caller]
fn kind(declarations: &str, body: &str) -> FaultKind {
    results(declarations, body, 1, 32).unwrap_err().kind
}

#[test]
fn a_fault_names_its_thread_and_address() {
    let machine = Machine::default();
    let buffer = machine.zeros(100);
    let source = text("", "mad.wide.u32 %d0, %i, 4, %a;\nst.global.u32 [%d0], 1;");
    let fault = machine.run(&machine.load(&source), 2, 64, [buffer, 0]).unwrap_err();
    assert_eq!(
        (&fault.kind, fault.block, fault.thread),
        (&FaultKind::IllegalAddress(buffer + 400), [1, 0, 0], [36, 0, 0])
    );
    assert!(source.lines().nth(fault.line as usize - 1).unwrap().starts_with("st.global"), "{fault}");
}

#[test]
fn a_read_only_mapping_refuses_stores() {
    let mut machine = Machine::default();
    let buffer = machine.zeros(1);
    machine.read_only = Some(buffer);
    machine.run(&machine.load(&text("", "ld.volatile.u32 %r0, [%a];")), 1, 1, [buffer, 0]).unwrap();
    for write in ["st.u32 [%a], 1;", "red.add.u32 [%a], 1;", "red.or.b32 [%a], 1;"] {
        assert_eq!(
            machine.run(&machine.load(&text("", write)), 1, 1, [buffer, 0]).unwrap_err().kind,
            FaultKind::IllegalAddress(buffer)
        );
    }
}

#[test]
fn bad_addresses_fault() {
    assert_eq!(kind("", "ld.u32 %r0, [0];"), FaultKind::IllegalAddress(0));
    assert!(matches!(kind("", "ld.u32 %r0, [%b+-4];"), FaultKind::IllegalAddress(_)));
    assert!(matches!(kind("", "mad.wide.u32 %d1, %i, 6, %b; ld.u32 %r0, [%d1];"), FaultKind::Misaligned(_)));
    assert!(matches!(kind("", "ld.v4.u32 {%r0, %r1, %r2, %r3}, [%b+8];"), FaultKind::Misaligned(_)));
    assert_eq!(kind(".shared .b32 s[4];", "st.shared.u32 [s+4096], 1;"), FaultKind::IllegalAddress(0x1400));
    assert!(matches!(kind("", ".local .b32 l[4]; st.local.u32 [l+-100000], 1;"), FaultKind::IllegalAddress(_)));
    assert!(matches!(
        kind("", ".local .b32 l[4]; mov.u64 %d1, l; mad.wide.u32 %d1, %i, 64, %d1; st.local.u32 [%d1], 1;"),
        FaultKind::IllegalAddress(_)
    ));
    assert!(matches!(
        kind(".shared .b32 s;", "cvta.shared.u64 %d1, s; ld.global.u32 %r0, [%d1];"),
        FaultKind::IllegalAddress(_)
    ));
    assert!(matches!(kind("", "cvta.param.u64 %d1, a; st.u32 [%d1], 1;"), FaultKind::IllegalAddress(_)));
}

#[test]
fn overruns_inside_a_window_do_not_fault() {
    let body = ".local .b32 l[4]; st.shared.u32 [s+16], 1; st.shared.u32 [s+-4], 1; st.local.u32 [l+16], 1;
        st.local.u32 [l+-4], 1; ld.shared.u32 %r0, [next];";
    assert_eq!(results(".shared .b32 s[4]; .shared .b32 next;", body, 1, 1).unwrap(), [1]);
}

#[test]
fn what_is_lacking_is_named_when_it_is_reached() {
    for (body, name) in [
        ("frobnicate.u32 %r0;", "frobnicate.u32"),
        ("add.wobbly.u32 %r0, %r1, %r1;", "add.wobbly.u32"),
        ("add.u64 %d0, %r1, %r1;", "add.u64"),
        ("call missing;", "missing"),
    ] {
        assert_eq!(kind(".extern .func missing();", body), FaultKind::Unsupported(name.into()));
        results(".extern .func missing();", &format!("setp.gt.u32 %p0, %i, 99; @%p0 {body}"), 1, 32).unwrap();
    }
}

#[test]
fn control_faults() {
    assert_eq!(kind("", "setp.eq.u32 %p0, %i, 31; @%p0 trap;"), FaultKind::Trap);
    assert_eq!(kind(".func forever() { call forever; ret; }", "call forever;"), FaultKind::StackOverflow);
    assert_eq!(kind("", "alloca.u64 %d1, 100000;"), FaultKind::StackOverflow);
    assert_eq!(kind("", "signature: .callprototype _ (); call %a, signature;"), FaultKind::InvalidPc);
    assert_eq!(kind("", "table: .branchtargets A; brx.idx %i, table; A:"), FaultKind::InvalidPc);
    assert_eq!(results("", "shr.u32 %r1, %i, 5; bar.sync %r1;", 1, 64).unwrap_err().kind, FaultKind::Deadlock);
}

#[test]
fn a_failed_assertion_reads_as_on_a_gpu() {
    let declarations =
        ".extern .func __assertfail(.param .b64 m, .param .b64 f, .param .b32 l, .param .b64 n, .param .b64 s);
        .global .b8 x[2] = {120, 0};";
    let body = "setp.eq.u32 %p0, %i, 3; mov.u64 %d1, x; @%p0 call __assertfail, (%d1, %d1, 7, %d1, 1);";
    assert_eq!(
        kind(declarations, body),
        FaultKind::Assert("x:7: x: block: [0,0,0], thread: [3,0,0] Assertion `x` failed.\n".into())
    );
}
