//! The account that ends every run: what was checked, how finely, what was not, and what to do about it.

use std::collections::{BTreeMap, BTreeSet};

use super::{Remark, count, some_of};
use crate::{Caveat, CaveatKind, Checker, Coverage, Ending, Frame, Gap, GapKind, KernelCoverage, Refusal, Report};

/// Names listed on one line. The JSON and HTML reports have them all.
const MOST_NAMES: usize = 4;

const ANOTHER_DEVICE: &str =
    "build it for this device's architecture, or have the CPU device present its own: CAPSAN_CPU_ARCH=100 for sm_100";

/// The summary of a run, or of several merged.
pub fn summary(report: &Report) -> Vec<Remark> {
    let mut remarks = vec![launches(report)];
    remarks.extend(checks(&report.coverage));
    remarks.extend(library_calls(&report.coverage));
    remarks.extend(host_operators(&report.coverage.host_operators));
    remarks.extend(refusals(&report.coverage.refusals));
    remarks.extend(inventory(&report.coverage, true));
    remarks.extend(caveats(&report.coverage.caveats));
    remarks.extend(suppressions(report));
    remarks.extend(endings(report));
    remarks
}

/// The granularity of the checks, and everything that has none. `launched` is false for kernels that were only read.
pub fn inventory(coverage: &Coverage, launched: bool) -> Vec<Remark> {
    let mut remarks = Vec::new();
    let bounds = coverage.bounds();
    if bounds.total() > 0 {
        let parts = bounds.parts().into_iter().filter(|(_, number)| *number > 0);
        let parts: Vec<_> = parts.map(|(name, number)| format!("{number} by {name}")).collect();
        let remedy = (bounds.address > 0).then_some(
            "an access checked by address only passes if it lands in any live object; `capsan instrument` shows which",
        );
        let text = format!("{}: {}", count(bounds.total(), "access instruction"), parts.join(", "));
        remarks.push(Remark { topic: "bounds", text, remedy });
    }

    remarks.extend(gaps(&coverage.kernels, launched));

    let mut instructions: BTreeMap<&str, u64> = BTreeMap::new();
    for (name, number) in coverage.kernels.iter().flat_map(|kernel| &kernel.unchecked_instructions) {
        let sum = instructions.entry(name).or_default();
        *sum = sum.saturating_add(*number);
    }
    if !instructions.is_empty() {
        let names = some_of(instructions.iter().map(|(name, number)| format!("{name} ({number})")), 2 * MOST_NAMES);
        let remedy = Some("capsan has no check for these; the rest of each kernel is checked");
        remarks.push(Remark { topic: "unchecked", text: format!("instructions {names}"), remedy });
    }

    let calls: BTreeSet<_> = coverage.kernels.iter().flat_map(|kernel| &kernel.unchecked_calls).collect();
    if !calls.is_empty() {
        let names = some_of(calls.iter().map(|name| format!("`{name}`")), MOST_NAMES);
        let remedy = Some("build the code that defines them with -lineinfo, so that it keeps its PTX");
        remarks.push(Remark { topic: "unchecked", text: format!("pointers reach unchecked code in {names}"), remedy });
    }
    remarks
}

/// Why a kernel is unchecked.
pub fn gap(gap: &Gap) -> String {
    let reason = match gap.kind {
        GapKind::NoPtx => "no PTX",
        GapKind::OtherPtx => "no matching PTX",
        GapKind::OtherDevice => "built for another device",
        GapKind::Filtered => "left out by a kernel filter",
        GapKind::Malformed => "the module cannot be read",
        GapKind::NotRewritten => "could not be rewritten",
        GapKind::TooLarge => "its module calls through pointers, and is too large to rewrite whole",
        GapKind::Other => "not checked",
    };
    if gap.detail.is_empty() { reason.to_owned() } else { format!("{reason} ({})", gap.detail) }
}

/// One remark for each reason, naming the most launched kernels.
fn gaps(kernels: &[KernelCoverage], launched: bool) -> impl Iterator<Item = Remark> {
    let mut by_kind: BTreeMap<(GapKind, bool), Vec<&KernelCoverage>> = BTreeMap::new();
    for kernel in kernels.iter().filter(|kernel| kernel.unchecked_launches > 0 || !launched) {
        let is_installed =
            |path: &String| path.split('/').any(|part| matches!(part, "site-packages" | "dist-packages"));
        let in_wheel = kernel.origin.as_ref().is_some_and(is_installed);
        kernel.gap.iter().for_each(|gap| by_kind.entry((gap.kind, in_wheel)).or_default().push(kernel));
    }
    by_kind.into_iter().map(move |((kind, in_wheel), mut kernels)| {
        kernels.sort_by_key(|kernel| std::cmp::Reverse(kernel.unchecked_launches));
        let launches = kernels.iter().fold(0_u64, |sum, kernel| sum.saturating_add(kernel.unchecked_launches));
        let names = some_of(distinct(kernels.iter().map(|kernel| format!("`{}`", kernel.kernel))), MOST_NAMES);
        let details = kernels.iter().filter_map(|kernel| Some(kernel.gap.as_ref()?.detail.clone()));
        let detail = some_of(distinct(details.filter(|detail| !detail.is_empty())), 2);
        let subject = if launched { format!("{} of {names}", count(launches, "launch")) } else { names };
        Remark {
            topic: "unchecked",
            text: format!("{subject}: {}", gap(&Gap { kind, detail })),
            remedy: gap_remedy(kind, in_wheel),
        }
    })
}

fn distinct(texts: impl Iterator<Item = String>) -> std::vec::IntoIter<String> {
    let mut seen = BTreeSet::new();
    texts.filter(|text| seen.insert(text.clone())).collect::<Vec<_>>().into_iter()
}

fn gap_remedy(kind: GapKind, in_wheel: bool) -> Option<&'static str> {
    match kind {
        GapKind::NoPtx | GapKind::OtherPtx if in_wheel => Some(
            "an installed package ships these as machine code; if it is your own, reinstall it from source with \
             NVCC_APPEND_FLAGS=-lineinfo",
        ),
        GapKind::OtherDevice => Some(ANOTHER_DEVICE),
        GapKind::NoPtx | GapKind::OtherPtx => Some(
            "one clean rebuild with NVCC_APPEND_FLAGS=-lineinfo puts the PTX inside every cubin, `-real` architectures \
             included; closed libraries such as cuBLAS have none",
        ),
        GapKind::Malformed => Some("rebuild or reinstall the file that holds it"),
        GapKind::NotRewritten => Some("this is a gap in capsan; please report it with the kernel's PTX"),
        GapKind::TooLarge => Some("if it is your own, build the kernels to check in a smaller module, or without -G"),
        GapKind::Filtered | GapKind::Other => None,
    }
}

fn launches(report: &Report) -> Remark {
    let coverage = &report.coverage;
    let devices: BTreeSet<_> = report.runs.iter().map(|run| run.device.as_str()).collect();
    let devices: Vec<_> =
        devices.iter().map(|name| if *name == "cpu" { "the CPU device" } else { "the GPU" }).collect();
    let mut place = if devices.is_empty() { String::new() } else { format!(" on {}", devices.join(" and ")) };
    if report.runs.len() > 1 {
        place += &format!(", in {} runs", report.runs.len());
    }
    if coverage.launches == 0 && coverage.refused_launches > 0 {
        return Remark { topic: "checked", text: format!("no kernel ran{place}"), remedy: None };
    }
    if coverage.launches == 0 {
        let advice = "if some should have been, check that CUDA starts and that nothing clears LD_PRELOAD";
        let remedy = report.heaps.is_empty().then_some(advice);
        let which = if coverage.library_calls.is_empty() { "" } else { " other than a library's" };
        return Remark { topic: "checked", text: format!("no kernel{which} was launched{place}"), remedy };
    }
    let mut text = format!("{} of {}{place}", coverage.checked_launches(), count(coverage.launches, "launch"));
    if coverage.proved_launches > 0 {
        text += &format!(" ({} proved safe)", coverage.proved_launches);
    }
    Remark { topic: "checked", text, remedy: None }
}

/// What was looked for, if that was more than memory errors, and what was not.
fn checks(coverage: &Coverage) -> impl Iterator<Item = Remark> {
    let name = |checker| match checker {
        Checker::Memory => "memory errors",
        Checker::Uninitialised => "uninitialised values",
        Checker::Race => "races",
        Checker::Barrier => "barrier misuse",
    };
    let [made, skipped] = [true, false].map(|is_made| {
        Vec::from_iter(Checker::ALL.into_iter().filter(|it| coverage.checks.contains(it) == is_made).map(name))
    });
    let list = |names: &[&str]| match names {
        [first @ .., last] if !first.is_empty() => format!("{} and {last}", first.join(", ")),
        _ => names.concat(),
    };
    let limit = if coverage.unchecked_launches > 0 { ", in the checked launches only" } else { "" };
    let made = (made.len() > 1).then(|| ("looked for", list(&made) + limit));
    let skipped =
        (!skipped.is_empty()).then(|| ("skipped", list(&skipped) + ", which --check all looks for on the CPU device"));
    let unseen = "races with the host's own accesses, and for want of a proxy fence or of each lane's own fence";
    let unseen = coverage.checks.contains(&Checker::Race).then(|| ("not seen", unseen.to_owned()));
    made.into_iter().chain(skipped).chain(unseen).map(|(topic, text)| Remark { topic, text, remedy: None })
}

fn library_calls(coverage: &Coverage) -> Option<Remark> {
    let (total, names) = commonest(&coverage.library_calls)?;
    let mut text = format!("{total} of libraries, with their operands checked: {names}");
    if coverage.launches_checked_by_call > 0 {
        text += &format!("; {} checked by their call", count(coverage.launches_checked_by_call, "launch"));
    }
    Some(Remark { topic: "by call", text, remedy: None })
}

fn host_operators(calls: &BTreeMap<String, u64>) -> Option<Remark> {
    let (total, names) = commonest(calls)?;
    let text = format!("{total} of PyTorch's own operators, with only their operands checked: {names}");
    Some(Remark { topic: "on the host", text, remedy: None })
}

/// How many calls there were, if any, and the names that had most.
fn commonest(calls: &BTreeMap<String, u64>) -> Option<(String, String)> {
    let mut names = Vec::from_iter(calls);
    names.sort_by_key(|(_, calls)| std::cmp::Reverse(**calls));
    let total = count(calls.values().copied().reduce(u64::saturating_add)?, "call");
    Some((total, some_of(names.iter().map(|(name, _)| format!("`{name}`")), MOST_NAMES)))
}

/// One remark for each of the first few places, and one for all the others.
fn refusals(refusals: &[Refusal]) -> Vec<Remark> {
    let remark = |text| Remark { topic: "refused", text, remedy: None };
    let (shown, others) = refusals.split_at(refusals.len().min(2 * MOST_NAMES));
    let shown = shown.iter().map(|Refusal { launch, error, count: launches }| {
        let subject =
            if launch.in_graph { "a graph".to_owned() } else { format!("`{}`", super::bugs::launched(launch)) };
        let place = Frame::shown(&launch.frames).map(|frame| format!(" at {}", frame.place())).unwrap_or_default();
        remark(format!("{} of {subject}{place}: {error}", count(*launches, "launch")))
    });
    let more = others.iter().fold(0_u64, |sum, refusal| sum.saturating_add(refusal.count));
    let mut remarks: Vec<_> = shown.chain((more > 0).then(|| remark(count(more, "other launch")))).collect();
    if let Some(last) = remarks.last_mut() {
        last.remedy = Some("a refused launch never runs; test cudaGetLastError() after each");
    }
    remarks
}

fn caveats(caveats: &[Caveat]) -> impl Iterator<Item = Remark> {
    // Each fallback is a sentence of its own.
    caveats.chunk_by(|a, b| a.kind == b.kind && a.kind != CaveatKind::Fallback).map(|group| {
        let total = group.iter().fold(0_u64, |sum, caveat| sum.saturating_add(caveat.count));
        let details: Vec<_> = group.iter().map(|caveat| caveat.detail.clone()).filter(|text| !text.is_empty()).collect();
        let details = some_of(details.into_iter(), MOST_NAMES);
        let aside = if details.is_empty() { String::new() } else { format!(" ({details})") };
        let (topic, text, remedy) = match group[0].kind {
            CaveatKind::TableHeap => (
                "lifetime",
                format!("the table heap was used{aside}: a stale pointer is caught only while its block is in quarantine"),
                Some("a larger --quarantine keeps blocks for longer; the tagged heap has no such limit"),
            ),
            CaveatKind::SweptReuse => (
                "lifetime",
                format!("{} reused after a sweep found no pointer to them", count(total, "address range")),
                Some("a sweep cannot see a pointer that is compressed, encoded or kept in a file"),
            ),
            CaveatKind::ForcedReuse => (
                "lifetime",
                format!("{} reused with no proof that nothing pointed there{aside}", count(total, "address range")),
                Some("a stale pointer to one would be missed; raise --quarantine, or try a smaller input"),
            ),
            CaveatKind::UnjudgedFree => (
                "lifetime",
                format!("{} not ordered after kernels that may have used the buffer", count(total, "free")),
                Some("they left no record of it, or a flag may have ordered it; order each free with a stream or an event"),
            ),
            CaveatKind::LateRevocation => (
                "lifetime",
                format!("{} could follow a stored pointer to a freed block", count(total, "launch")),
                Some("an earlier kernel still had the right to it; --force-blocking-launches closes the gap"),
            ),
            CaveatKind::ReusedBlock => (
                "lifetime",
                format!("{} of a pool reused, so a stale pointer to one names the new block", count(total, "block")),
                None,
            ),
            CaveatKind::InnerScopes => {
                ("lifetime", "the end of an inner scope or an inlined function does not end its stack variables".to_owned(), None)
            }
            CaveatKind::DoubtfulAccess => (
                "bounds",
                format!("{} went ahead through a pointer that lay by one object and reached into another{aside}", count(total, "access")),
                Some("that is legal for a pointer such as `base - first`; otherwise an index is far out of bounds"),
            ),
            CaveatKind::TestSwitch => ("weakened", format!("{details} is set, which is for capsan's own tests"), None),
            CaveatKind::PoolBounds => (
                "pools",
                format!("bounds are per pool, not per block{aside}"),
                Some("an overflow from one block into the next is missed; turn the pool off, or use a supported version"),
            ),
            CaveatKind::SharedAllocation => (
                "pools",
                format!("distinct arguments lie in one allocation{aside}, so they share its bounds"),
                Some("if it is a pool, declare its blocks with capsan.h; docs/pools.md has an RMM adaptor and an arena recipe"),
            ),
            CaveatKind::WholePoolCopy => (
                "pools",
                "a copy or fill of a freed block went ahead, since the block is as large as its pool".to_owned(),
                Some("a pool may clear or move all its memory at once; if this one does not, it was a use after free"),
            ),
            CaveatKind::RaggedTensor => (
                "bounds",
                "a tensor map ends a few bytes after its buffer, and loads of those bytes went ahead".to_owned(),
                Some("libraries round a row up to 16 bytes; if this map was not rounded, its buffer is too short"),
            ),
            CaveatKind::UnknownMap => (
                "unchecked",
                "the bounds of copies through a tensor map whose box capsan does not know".to_owned(),
                Some("docs/checks.md lists the maps that are checked in full"),
            ),
            CaveatKind::OtherAllocator => (
                "unchecked",
                "the host's side of copies, since capsan does not know this `malloc`".to_owned(),
                Some("run it once with glibc's, a shared jemalloc or AddressSanitizer's"),
            ),
            CaveatKind::ReusedHostBlock => (
                "lifetime",
                "a graph's copy of a freed host allocation went ahead, since other memory had taken its address".to_owned(),
                Some("that is legal if the program meant the new memory; otherwise update the node, or capture again"),
            ),
            CaveatKind::LoadedPointer => (
                "policy",
                format!("it does not restrict the pointers that a kernel loads from memory, in a graph or if it may wait{aside}"),
                Some("such a kernel can reach an object that it was not granted; pass the pointer as an argument"),
            ),
            CaveatKind::PolicyMargin => {
                ("policy", "it does not restrict a loaded pointer that lies outside its object, such as an end pointer".to_owned(), None)
            }
            CaveatKind::MemberBounds => (
                "bounds",
                "members have their own only in -G builds, and not against a constant index if they start a struct".to_owned(),
                Some("PTX shows such an index as it does the next member; `capsan::narrow` works in every build"),
            ),
            CaveatKind::StaticRuntime => (
                "unchecked",
                "copies that run past a symbol, which a static CUDA runtime refuses before capsan sees them".to_owned(),
                Some("look at their status, or link with -cudart shared"),
            ),
            CaveatKind::StaticLibrary => (
                "unchecked",
                format!("the calls of a statically linked library{aside}, and its kernels that have no PTX"),
                Some("link the shared library, and the operands of its calls are checked"),
            ),
            CaveatKind::UncheckedCall => {
                ("unchecked", format!("calls of {details}"), Some("capsan does not check the memory that these reach"))
            }
            CaveatKind::UnjudgedStreams => (
                "races",
                "some work in different streams was not judged, since a flag or a host function may have ordered it".to_owned(),
                Some("order streams with events, and a race between them is found"),
            ),
            CaveatKind::UnjudgedHazards => ("unchecked", details, None),
            CaveatKind::SharedWithProcess => (
                "values",
                "memory that is shared with another process counts as written, so an uninitialised value there is missed".to_owned(),
                None,
            ),
            CaveatKind::RefusedModule => (
                "refused",
                format!("a module did not load{aside}, so its kernels cannot have run"),
                Some(ANOTHER_DEVICE),
            ),
            CaveatKind::Fallback => ("fallback", details, None),
            CaveatKind::Unsupported => ("unsupported", format!("the CPU device lacks {details}"), None),
            CaveatKind::Other => ("note", details, None),
        };
        Remark { topic, text, remedy }
    })
}

fn suppressions(report: &Report) -> Option<Remark> {
    if report.suppressions.is_empty() && report.suppressed.is_empty() {
        return None;
    }
    let unused = report.suppressions.iter().filter(|entry| entry.matches == 0);
    let unused: Vec<_> = unused.map(|entry| format!("{}:{}", entry.file, entry.line)).collect();
    let mut text = count(report.suppressed.len() as u64, "finding");
    if !unused.is_empty() {
        let entries = if unused.len() == 1 { "entry" } else { "entries" };
        text += &format!("; {} unused {entries}: {}", unused.len(), some_of(unused.iter().cloned(), MOST_NAMES));
    }
    Some(Remark { topic: "suppressed", text, remedy: None })
}

fn endings(report: &Report) -> Option<Remark> {
    let abnormal = report.runs.iter().filter_map(|run| {
        let how = match run.ending? {
            Ending::Exited(0) => return None,
            Ending::Exited(status) => format!("exited with status {status}"),
            Ending::Signal(signal) => format!("was ended by signal {signal}{}", signal_name(signal)),
            Ending::Halted => "was stopped at its first finding".to_owned(),
        };
        Some(run.rank.map_or(how.clone(), |rank| format!("rank {rank} {how}")))
    });
    let abnormal: Vec<_> = abnormal.collect();
    (!abnormal.is_empty()).then(|| Remark {
        topic: "program",
        text: some_of(abnormal.into_iter(), MOST_NAMES),
        remedy: None,
    })
}

/// ` (SIGSEGV)`, or nothing for a rare signal.
pub fn signal_name(signal: u8) -> &'static str {
    match signal {
        1 => " (SIGHUP)",
        2 => " (SIGINT)",
        4 => " (SIGILL)",
        6 => " (SIGABRT)",
        7 => " (SIGBUS)",
        8 => " (SIGFPE)",
        9 => " (SIGKILL)",
        11 => " (SIGSEGV)",
        13 => " (SIGPIPE)",
        15 => " (SIGTERM)",
        _ => "",
    }
}
