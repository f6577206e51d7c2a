//! Generations, fences, the sweep, margins and devices.

use std::collections::HashSet;
use std::sync::atomic::{AtomicU32, Ordering};

use capsan_capability::{Demand, Permissions, Violation, extent};
use capsan_heap::{Error, Fence, Options, Quarantine, Request, Resolved};

use crate::fake::*;

fn shrunken(wide_burst: u32, sweep: bool) -> TestHeap {
    heap(Options { ranges_per_class: Some(8), wide_burst, sweep, ..Options::default() })
}

/// Frees a block that the program still points to, churns, and returns whether its address was ever live again.
fn stale_pointer_revives(heap: &TestHeap, size: u64, cycles: u32) -> bool {
    let ballast = allocate(heap, 4096);
    let stale = allocate(heap, size);
    heap.memory().0.lock().roots.push(stale.base());
    free(heap, &stale);
    free(heap, &ballast);
    (0..cycles).any(|_| {
        let block = allocate(heap, size);
        heap.publish().unwrap();
        let revived = matches!(heap.resolve(stale.base()), Resolved::Live(_));
        free(heap, &block);
        revived
    })
}

#[test]
fn after_reuse_bounds_accept_a_stale_pointer_and_the_generation_rejects_it() {
    let heap = heap(Options::default());
    let store = Demand::bytes(16, Permissions::WRITE);
    let first = allocate(&heap, 2 * MIB);
    let (issued, bytes) = (first.capability(), physical(&heap, first.base()));
    free(&heap, &first);
    let second = allocate(&heap, 2 * MIB);

    assert_eq!(physical(&heap, second.base()), bytes, "the second object has the first one's bytes");
    let stale = header(&heap, 0, issued.base).unwrap();
    assert!(stale.covers(issued.base, store.size));
    assert_eq!(stale.check(issued.base, store), Err(Violation::Lifetime));
    assert_eq!(header(&heap, 0, second.base()).unwrap().check(second.base(), store), Ok(()));
}

#[test]
fn a_named_range_survives_thousands_of_wraps_and_the_others_are_reused() {
    let heap = shrunken(u32::MAX, true);
    assert!(!stale_pointer_revives(&heap, 3 * MIB, 16_000));
    let statistics = heap.statistics();
    assert!(statistics.sweeps > 2000 && statistics.swept_reuse > 15_000);
    assert_eq!(statistics.forced_reuse, 0);
}

#[test]
fn dense_views_are_swept_too() {
    for size in [2000, 200_000] {
        let heap = shrunken(0, true);
        (0..100).for_each(|_| free(&heap, &allocate(&heap, size)));
        assert!(!stale_pointer_revives(&heap, size, 40_000));
        assert!(heap.statistics().sweeps > 10 && heap.statistics().forced_reuse == 0);
    }
}

#[test]
fn without_the_sweep_the_stale_pointer_revives_and_that_is_counted() {
    let heap = shrunken(u32::MAX, false);
    assert!(stale_pointer_revives(&heap, 3 * MIB, 16));
    assert!(heap.statistics().forced_reuse > 0);
}

#[test]
fn a_program_that_names_every_old_address_still_runs() {
    let heap = shrunken(u32::MAX, true);
    for _ in 0..100 {
        let block = allocate(&heap, 100);
        heap.memory().0.lock().roots.push(block.base());
        free(&heap, &block);
    }
    assert_eq!(heap.statistics().forced_reuse, 92);
}

#[test]
fn no_address_repeats_and_history_is_bounded() {
    let heap = heap(dense());
    let mut seen = HashSet::new();
    let bases: Vec<u64> = (0..300_000)
        .map(|_| {
            let block = allocate(&heap, 400);
            assert!(seen.insert(block.base()));
            free(&heap, &block);
            block.base()
        })
        .collect();
    assert!(bases.iter().all(|&base| matches!(heap.resolve(base), Resolved::Freed(_) | Resolved::Forgotten)));
    let remembered = bases.iter().filter(|&&base| matches!(heap.resolve(base), Resolved::Freed(_))).count();
    assert!((50_000..140_000).contains(&remembered), "{remembered}");
}

#[test]
fn far_biased_roots_name_no_other_allocation() {
    for (options, biases) in [(Options::default(), &[4000, 65_536, 4_000_000, 1 << 28][..]), (dense(), &[4_000_000])] {
        let heap = heap(options);
        let blocks: Vec<_> = (0..200).map(|index| allocate(&heap, [1024, 8 * MIB, 40_000][index % 3])).collect();
        for (block, bias) in blocks.iter().flat_map(|block| biases.iter().map(move |bias| (block, bias))) {
            for root in [block.base() - bias, block.base() + bias] {
                assert!(header(&heap, 0, root).is_none_or(|found| found.base == block.base()));
            }
        }
    }
}

#[test]
fn large_allocations_lie_between_holes() {
    let heap = heap(Options::default());
    let block = allocate(&heap, 4 * MIB);
    assert_eq!([physical(&heap, block.base() - 1), physical(&heap, block.base() + 4 * MIB)], [None, None]);
    assert!(block.gaps().iter().all(|gap| gap.is_empty()));
}

#[test]
fn held_memory_and_its_header_last_until_the_fence_passes() {
    let heap = heap(Options::default());
    let block = allocate(&heap, 4 * MIB);
    assert_eq!(heap.killing_store(&block), None);
    let (alive, bytes) = (header(&heap, 0, block.base()), physical(&heap, block.base()));
    let gate = free_behind_gate(&heap, &block, Some(1));
    assert_eq!(heap.killing_store(&block).map(|store| store.1), Some(block.capability().extent));

    let elsewhere = heap.allocate(Request { queue: Some(2), ..request(4 * MIB) }, ()).unwrap();
    let in_order = heap.allocate(Request { queue: Some(1), ..request(4 * MIB) }, ()).unwrap();
    assert_ne!(physical(&heap, elsewhere.base()), bytes);
    assert_eq!(physical(&heap, in_order.base()), bytes);
    assert!(matches!(heap.resolve(block.base()), Resolved::Freed(_)));
    assert_eq!((header(&heap, 0, block.base()), physical(&heap, block.base())), (alive, bytes));

    gate.wait();
    heap.poll(0);
    assert_eq!((header(&heap, 0, block.base()), physical(&heap, block.base())), (Some(block.capability()), None));
    assert_ne!(physical(&heap, allocate(&heap, 4 * MIB).base()), bytes);
}

#[test]
fn a_header_can_be_killed_while_its_memory_is_held() {
    let heap = heap(Options::default());
    let block = allocate(&heap, 100);
    header(&heap, 0, block.base());
    free_behind_gate(&heap, &block, None);
    assert!(heap.kill_header(&block));
    assert_eq!(header(&heap, 0, block.base()), Some(block.capability()));
    assert!(physical(&heap, block.base()).is_some());
}

#[test]
fn the_quarantine_is_given_back_before_memory_runs_out() {
    let heap = heap(Options::default());
    heap.memory().0.lock().capacity = Some(102 * MIB);
    let small: Vec<_> = (0..60).map(|_| allocate(&heap, MIB / 2)).collect();
    let (waited, pending) = (allocate(&heap, 30 * MIB), allocate(&heap, 32 * MIB));
    small.iter().chain([&waited]).for_each(|block| free(&heap, block));
    let gate = free_behind_gate(&heap, &pending, None);
    assert_eq!(heap.reclaimable(0), 94 * MIB);

    allocate(&heap, 100 * MIB);
    assert!(gate.passed());
    assert_eq!(heap.allocate(request(1), ()).err(), Some(Error::OutOfMemory));
    assert_eq!(heap.allocate(request(u64::MAX), ()).err(), Some(Error::OutOfMemory));
}

#[test]
fn a_device_with_no_room_for_headers_is_full() {
    let heap = heap(Options::default());
    heap.memory().0.lock().capacity = Some(2 * MIB);
    assert_eq!(heap.allocate(request(1), ()).err(), Some(Error::OutOfMemory));
}

#[test]
fn the_quarantine_keeps_to_its_budget() {
    let heap = heap(Options { quarantine_bytes: 20 * MIB, ..Options::default() });
    let blocks: Vec<_> = (1..200).map(|index| allocate(&heap, index * 50_000)).collect();
    blocks.iter().for_each(|block| free(&heap, block));
    assert!((MIB..=20 * MIB).contains(&heap.statistics().peak_quarantine_bytes));
}

#[test]
fn subdivision_shows_in_the_header() {
    let heap = heap(Options::default());
    let block = allocate(&heap, 1000);
    for subdivided in [false, true, false] {
        heap.subdivide(&block, subdivided);
        assert_eq!(header(&heap, 0, block.base()).unwrap().has(extent::SUBDIVIDED), subdivided);
    }
}

#[test]
fn a_peer_reaches_memory_and_headers_only_while_it_is_allowed() {
    let heap = heap(Options { devices: 2, ..Options::default() });
    let earlier = allocate(&heap, 1000);
    assert_eq!(header(&heap, 1, earlier.base()), None);
    heap.set_peer(0, 1, true).unwrap();
    let later = allocate(&heap, 100 * MIB);
    for allowed in [true, false] {
        heap.set_peer(0, 1, allowed).unwrap();
        for block in [&earlier, &later] {
            assert_eq!(header(&heap, 1, block.base()), allowed.then(|| block.capability()));
            assert_eq!(heap.memory().0.lock().translate(1, block.base()).is_some(), allowed);
        }
    }
}

#[test]
fn eight_devices_share_the_zones_whatever_the_order_of_sizes() {
    let heap = heap(Options { devices: 8, ..dense() });
    for device in 0..8 {
        for shift in 8..36 {
            for _ in 0..4 {
                assert_eq!(heap.allocate(Request { device, ..request(1 << shift) }, ()).unwrap().device(), device);
            }
        }
    }
}

#[test]
fn refused_zones_are_skipped_and_none_is_an_error() {
    let heap = heap(Options::default());
    heap.memory().0.lock().refused_zones = (1..=41).collect();
    assert_eq!(allocate(&heap, 100).base() >> 41, 42);
    assert_eq!(heap.allocate(request(100 * MIB), ()).err(), Some(Error::NoAddresses));
    assert!(matches!(heap.resolve(1 << 41), Resolved::Foreign));
}

#[test]
fn of_eight_racing_frees_exactly_one_succeeds() {
    let heap = heap(dense());
    let blocks: Vec<_> = (0..5000).map(|_| allocate(&heap, 100)).collect();
    let freed = AtomicU32::new(0);
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| {
                for block in blocks.iter().filter(|block| block.kill()) {
                    heap.retire(block, None);
                    freed.fetch_add(1, Ordering::Relaxed);
                    let own = allocate(&heap, 300);
                    assert!(matches!(heap.resolve(own.base()), Resolved::Live(found) if found.size() == 300));
                }
            });
        }
    });
    assert_eq!((freed.into_inner(), heap.live().len()), (5000, 5000));
}

#[test]
fn the_plain_quarantine_evicts_the_oldest() {
    let mut quarantine = Quarantine::new(100);
    assert_eq!([quarantine.push(60, 'a'), quarantine.push(40, 'b'), quarantine.push(1, 'c')], [&[][..], &[], &['a']]);
    assert_eq!(quarantine.drain_where(|&item| item == 'c'), ['c']);
    assert_eq!(quarantine.bytes(), 40);
    assert_eq!(quarantine.push(500, 'd'), ['b']);
    assert_eq!((quarantine.drain(), quarantine.bytes()), (vec!['d'], 0));
}
