use capsan_ptx::{Label, Operand, Symbol, parse};

use crate::{instructions, kernel, last_function};

#[test]
fn reads_and_writes() {
    for (instruction, writes, reads) in [
        ("@!p add.s32 a, b, 1", "a", "pb"),
        ("ld.global.v2.u32 {a, _}, [b+4]", "a", "b"),
        ("st.global.v2.u32 [a], {b, c}", "", "abc"),
        ("red.global.add.u32 [a], b", "", "ab"),
        ("atom.cas.b32 a, [b], c, d", "a", "bcd"),
        ("setp.lt.and.s32 p|q, a, b, !p", "pq", "abp"),
        ("shfl.sync.up.b32 a|p, b, 1, 0, c", "ap", "bc"),
        ("mov.b32 a.x, b", "a", "ab"),
        ("bar.sync a, b", "", "ab"),
        ("bar.warp.sync a", "", "a"),
        ("barrier.cta.red.popc.u32 a, b, !p", "a", "bp"),
        ("nanosleep.u32 a", "", "a"),
        ("stackrestore.u64 a", "", "a"),
        ("t: .branchtargets t; brx.idx a, t", "", "a"),
        ("call (a), f, (b, c)", "a", "bc"),
        ("call a, (b), table", "", "ab"),
        ("mbarrier.arrive.shared.b64 _, [a]", "", "a"),
        ("mbarrier.try_wait.shared.b64 p, [a], b", "p", "ab"),
        ("cp.async.bulk.tensor.2d.shared::cluster.global [a], [b, {c, d}], [a]", "", "abcda"),
        ("tex.1d.v2.f32.s32 {a, b}|p, [c, {d}]", "abp", "cd"),
        ("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {a, b}, c, d, p, 1, 1", "ab", "abcdp"),
        ("wgmma.wait_group.sync.aligned 0", "", ""),
        ("wmma.store.d.sync.aligned.row.m16n16k16.f32 [a], {b, c}, d", "", "abcd"),
        ("tcgen05.dealloc.cta_group::1.sync.aligned.b32 a, b", "", "ab"),
        ("tcgen05.ld.red.sync.aligned.32x32b.x2.min.f32 {a, b}, c, [d]", "abc", "d"),
    ] {
        let text = kernel(&format!(".reg .b32 a, b, c, d; .reg .pred p, q; {instruction};"));
        let module = parse(&text).unwrap();
        let function = last_function(&module);
        let (mut written, mut read) = (String::new(), String::new());
        instructions(function)[0].writes(|reg| written += function.group(reg).name);
        instructions(function)[0].reads(|reg| read += function.group(reg).name);
        assert_eq!((&*written, &*read), (writes, reads), "{instruction}");
    }
}

#[test]
fn calls_come_apart() {
    let text = kernel(".reg .b64 a; s: .callprototype _ (); call.uni f; call (a), a, (a, 1), s; ret;");
    let module = parse(&text).unwrap();
    let calls: Vec<_> = instructions(last_function(&module)).iter().map(|one| one.call()).collect();
    let [Some(direct), Some(indirect), None] = calls[..] else { panic!("{calls:?}") };
    assert_eq!(direct.target, &Operand::Symbol(Symbol::Module("f"), 0));
    assert_eq!((direct.results.len(), direct.arguments.len(), direct.signature), (0, 0, None));
    assert_eq!((indirect.results.len(), indirect.arguments.len(), indirect.signature), (1, 2, Some(Label(0))));
}
