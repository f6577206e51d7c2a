//! Folds the events of every process into one report, and shows each finding as it arrives.

use std::collections::{BTreeSet, HashMap};

use capsan_events::{Event, LaunchInfo, Permissions, SourceFrame};
use capsan_instrument::suppressed;
use capsan_report::policy::Policy;
use capsan_report::suppress::Suppressions;
use capsan_report::{Builder, Caveat, CaveatKind, FailureKind, Finding, Kind, render};

use super::progress::{self, Progress};
use super::translate::{self, Doubt, Translator};
use super::{identity, trouble};
use crate::options::{self, Targets};
use crate::outputs::Log;

pub struct Collector {
    pub suppressions: Suppressions,
    pub policy: Policy,
    pub progress: Progress,
    /// The process that capsan started.
    pub root: u32,
    /// Whether the first finding ends the run, and whether it has come.
    pub halts: bool,
    pub halted: bool,
    root_only: bool,
    allows_unchecked: bool,
    builder: Builder,
    log: Log,
    translator: Translator,
    processes: HashMap<u32, Process>,
    /// Findings that no test has been failed for yet: each one's index, and its process's lineage.
    unclaimed: BTreeSet<(usize, Vec<u32>)>,
}

#[derive(Default)]
struct Process {
    rank: Option<u32>,
    /// The process and its ancestors below capsan, or nothing if it was gone before they could be read.
    lineage: Vec<u32>,
    /// Its findings by id, since a repeat names only that.
    findings: HashMap<u64, Finding>,
}

impl Collector {
    pub fn new(log: Log, options: &options::Run) -> Self {
        let mut builder = Builder::default();
        if options.bounds.contains(&options::Bounds::Fields) {
            builder.caveat(Caveat { kind: CaveatKind::MemberBounds, count: 1, detail: String::new() });
        }
        Self {
            suppressions: Suppressions::default(),
            policy: Policy::default(),
            progress: Progress::default(),
            root: 0,
            halts: options.halt,
            halted: false,
            root_only: options.peers.target_processes == Targets::ApplicationOnly,
            allows_unchecked: options.allow_unchecked,
            builder,
            log,
            translator: Translator::default(),
            processes: HashMap::new(),
            unclaimed: BTreeSet::new(),
        }
    }

    pub fn accept(&mut self, id: u32, event: Event) {
        if self.root_only && id != self.root {
            return;
        }
        let process = self.processes.entry(id).or_default();
        match event {
            Event::Started { rank, .. } => {
                *process = Process { rank, lineage: identity::lineage(id), ..Process::default() };
            }
            Event::Finding(_) | Event::Repeat { .. } if self.halted => {}
            Event::Finding(event) => {
                let finding = self.translator.finding(&event);
                let finding = Finding { process: Some(id), ranks: process.rank.into_iter().collect(), ..finding };
                process.findings.insert(event.id, finding.clone());
                self.add(id, finding);
            }
            Event::Repeat { finding, times, threads } => {
                if let Some(first) = process.findings.get(&finding).cloned() {
                    self.add(id, Finding { count: times, threads, ..first });
                }
            }
            Event::Warning(event) => match self.translator.warning(&event) {
                Doubt::Caveat(caveat) => self.builder.caveat(caveat),
                Doubt::Warning(warning) => {
                    if let Some(new) = self.builder.warning(*warning) {
                        self.log.warning(new);
                    }
                }
            },
            Event::Rewriting { kernel } => self.progress.begin(id, kernel),
            Event::Rewritten => self.progress.end(id),
            Event::Running { kernel, blocks, seconds } => progress::running(&kernel, blocks, seconds),
            Event::Tried(_) | Event::Sites(..) | Event::Denied(..) => {}
            Event::Policy(text) => {
                if let Err(cause) = self.policy.add_file("capsan.grant", &text) {
                    self.builder.failure(FailureKind::Internal, format!("cannot apply capsan.grant: {cause}"));
                }
            }
            Event::Lacking(detail) if self.allows_unchecked => {
                self.builder.caveat(Caveat { kind: CaveatKind::Unsupported, count: 1, detail });
            }
            Event::Lacking(what) => {
                let message = format!("the CPU device lacks {what} (--allow-unchecked lets such a run pass)");
                self.builder.failure(FailureKind::Unsupported, message);
            }
            Event::InternalError(what) => self.builder.failure(FailureKind::Crash, trouble::internal(&what)),
            Event::Crashed(crash) => self.builder.failure(FailureKind::Crash, trouble::crash(&crash)),
            Event::Ended(coverage) => {
                self.progress.end(id);
                self.processes.remove(&id);
                translate::coverage(&mut self.translator, &coverage, &mut self.builder);
            }
        }
    }

    /// What the policy denies a kernel or call.
    pub fn denied(&mut self, user: &str, object: &capsan_events::Object) -> Permissions {
        let object = self.translator.object(object);
        let [reading, writing] =
            self.policy.denies(user, object.name.as_deref(), &object.allocated.unwrap_or_default().frames);
        let unless_allowed = |is_denied, permissions| if is_denied { permissions } else { Permissions::NONE };
        unless_allowed(reading, Permissions::READ) | unless_allowed(writing, Permissions::WRITE | Permissions::ATOMIC)
    }

    /// For each site of a twin, the faults that would be suppressed there in a launch.
    pub fn suppressed_sites(&mut self, launch: &LaunchInfo, sites: &[Vec<SourceFrame>]) -> Vec<u8> {
        let mut finding =
            Finding { launch: Some(self.translator.launch(launch)), ..Finding::new(Kind::OutOfBounds, Vec::new()) };
        let bits = |frames: &Vec<SourceFrame>| {
            finding.frames = self.translator.source_frames(frames);
            let kinds = [(Kind::OutOfBounds, suppressed::BOUNDS), (Kind::Permission, suppressed::PERMISSION)];
            kinds.into_iter().fold(0, |bits, (kind, bit)| {
                finding.kind = kind;
                if self.suppressions.would_silence(&finding) { bits | bit } else { bits }
            })
        };
        sites.iter().map(bits).collect()
    }

    /// The text of the findings that `process` and its descendants made since it last asked, which was during `test`.
    pub fn claim(&mut self, process: u32, test: &str) -> String {
        let theirs = self.unclaimed.extract_if(.., |(_, lineage)| lineage.is_empty() || lineage.contains(&process));
        let indices: BTreeSet<_> = theirs.map(|(index, _)| index).collect();
        let style = self.log.style.plain();
        let mut text = String::new();
        for index in indices {
            text += &render::text::finding(&self.builder.findings()[index], &style);
            self.builder.attribute(index, test);
        }
        text
    }

    /// The processes that use CUDA and have not ended.
    pub fn processes(&self) -> impl Iterator<Item = u32> {
        self.processes.keys().copied()
    }

    /// Whether any twin was built, and so added to the cache.
    pub fn rewrote(&self) -> bool {
        self.progress.kernels > 0
    }

    pub fn finish(mut self) -> (Builder, Log) {
        for place in self.policy.unused() {
            let detail = format!("the policy's entry at {place} applied to no object that was used");
            self.builder.caveat(Caveat { kind: CaveatKind::Other, count: 1, detail });
        }
        self.suppressions.into_uses().for_each(|entry| self.builder.suppression(entry));
        (self.builder, self.log)
    }

    fn add(&mut self, id: u32, finding: Finding) {
        if self.suppressions.silence(&finding) {
            return self.builder.suppressed(finding);
        }
        let index = self.builder.finding(finding, |new| {
            self.translator.quote(new);
            self.log.finding(new);
        });
        self.unclaimed.insert((index, self.processes[&id].lineage.clone()));
        self.halted = self.halts;
    }
}
