//! Whatever the parser accepts either runs or faults. It never panics, and never reaches outside the device.

use capsan_cpu_exec::FaultKind;

use crate::support::{Random, results};

const INSTRUCTIONS: &str = "
    add.cc.u64 %d1 , %d2 , %d3
    mad.wide.s32 %d1 , %r1 , 4 , %b
    mul24.hi.s32 %r1 , %r2 , %r3
    dp2a.lo.u32.s32 %r1 , %r2 , %r3 , %r4
    max.relu.s16x2 %r1 , %r2 , %r3
    div.s64 %d1 , %d2 , %d3
    lop3.b32 %r1 , %r2 , %r3 , %r4 , 0x96
    bfe.s64 %d1 , %d2 , %r1 , 5
    shf.l.wrap.b32 %r1 , %r2 , %r3 , %r4
    fns.b32 %r1 , %r2 , %r3 , %r4
    setp.lt.or.f16x2 %p1|%p2 , %r1 , %r2 , %p3
    slct.u64.f32 %d1 , %d2 , %d3 , %r1
    fma.rm.ftz.sat.f32 %r1 , %r2 , %r3 , %r4
    min.xorsign.abs.bf16x2 %r1 , %r2 , %r3
    cvt.rn.satfinite.e4m3x2.f32 %h1 , %r1 , %r2
    cvt.rzi.s16.f64 %h1 , %d1
    cvt.pack.sat.u8.s32.b32 %r1 , %r2 , %r3 , %r4
    mov.b64 {%r1,%r2} , %d1
    mov.b128 %q0 , {%d1,%d2}
    ld.global.v4.s8 {%r1,%r2,%r3,%r4} , [%b]
    ld.param.v2.u32 {%r1,%r2} , [a]
    st.local.v2.b64 [l] , {%d1,%d2}
    atom.shared.cas.b64 %d1 , [s] , %d2 , %d3
    red.global.add.v2.f32 [%b] , {%r1,%r2}
    cp.async.cg.shared.global [s] , [%b] , 16 , %r1
    cp.reduce.async.bulk.global.shared::cta.bulk_group.add.u32 [%b] , [s] , 32
    cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [s] , [%b,{%r1,%r2}] , [s]
    tensormap.replace.tile.box_dim.global.b1024.b32 [%b] , 1 , %r1
    mbarrier.arrive.expect_tx.shared.b64 %d1 , [s] , %r1
    shfl.sync.up.b32 %r1|%p1 , %r2 , %r3 , %r4 , -1
    redux.sync.add.u32 %r1 , %r2 , %i
    match.all.sync.b64 %r1|%p1 , %d1 , -1
    bar.red.popc.u32 %r1 , 0 , %p1
    vset4.u32.u32.lt.add %r1.b31 , %r2.b7654 , %r3 , %r4
    call (%r1) , f , (%d1)
    alloca.u64 %d1 , %d2 , 16
    stackrestore.u64 %d1
    ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%r1,%r2} , [s]
    wmma.load.a.sync.aligned.row.m16n16k16.s8 {%r1,%r2} , [%b] , 16
    mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16 {%r1,%r2} , {%r3,%r4} , {%r5} , {%r1,%r2}
    wgmma.mma_async.sync.aligned.m64n8k16.f16.f16.f16 {%r1,%r2} , 64 , 64 , %p1 , 1 , 1 , 0 , 1";

const DECLARATIONS: &str =
    ".shared .align 128 .b8 s[1024]; .func (.reg .b32 out) f(.reg .b64 in) { cvt.u32.u64 out, in; }";

#[test]
fn instructions_with_swapped_parts_do_no_harm() {
    let parts = |line: &'static str| {
        let (mnemonic, operands) = line.trim().split_once(' ').unwrap();
        (mnemonic.split('.').collect::<Vec<_>>(), operands.split(" , ").collect::<Vec<_>>())
    };
    let instructions: Vec<_> = INSTRUCTIONS.trim().lines().map(parts).collect();
    let modifiers: Vec<&str> =
        instructions.iter().flat_map(|(mnemonic, _)| mnemonic[1..].to_vec()).chain(["pred", "v8", "b8"]).collect();
    let operands: Vec<&str> =
        instructions.iter().flat_map(|(_, operands)| operands.clone()).chain(["_", "!%p1", "[%r1]", "l"]).collect();
    let (mut random, mut ran, mut panicked) = (Random(7), 0, Vec::new());
    let mut below = |limit: usize| random.next() as usize % limit;
    for round in 0..20_000 {
        let (mut mnemonic, mut list) = instructions[round % instructions.len()].clone();
        for _ in 0..=below(2) {
            let (in_mnemonic, in_list) = (below(mnemonic.len()), below(list.len().max(1)));
            match below(6) {
                0 | 1 if in_mnemonic > 0 => mnemonic[in_mnemonic] = modifiers[below(modifiers.len())],
                2 => mnemonic.push(modifiers[below(modifiers.len())]),
                3 => list.truncate(in_list),
                _ if !list.is_empty() => list[in_list] = operands[below(operands.len())],
                _ => {}
            }
        }
        let instruction = format!("{} {};", mnemonic.join("."), list.join(", "));
        let body = format!(
            ".local .align 16 .b8 l[64]; mul.lo.u32 %r1, %i, {}; cvt.s64.s32 %d2, %r1; {instruction} cvt.u32.u64 %r0, %d1; add.u32 %r0, %r0, %r1;",
            below(u32::MAX as usize) >> below(32)
        );
        match std::panic::catch_unwind(|| results(DECLARATIONS, &body, 1, 40).map_err(|fault| fault.kind)) {
            Ok(Ok(_)) => ran += 1,
            Ok(Err(FaultKind::Internal(_))) | Err(_) => panicked.push(instruction),
            Ok(Err(_)) => {}
        }
    }
    assert!(panicked.is_empty(), "{panicked:#?}");
    assert!(ran > 2000, "only {ran} ran");
}
