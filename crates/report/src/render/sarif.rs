//! SARIF 2.1.0, for code scanning.

use std::fmt::Write;

use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use super::Style;
use crate::wording::{self, Story};
use crate::{Finding, Frame, Kind, Report};

const WARNING_RULE: &str = "warning";

/// The whole log.
pub fn report(report: &Report, style: &Style) -> String {
    let rule = |id: &str, meaning: &str, level: &str| json!({ "id": id, "shortDescription": { "text": meaning }, "defaultConfiguration": { "level": level } });
    let mut rules: Vec<_> = Kind::ALL.map(|kind| rule(kind.name(), wording::meaning(kind), "error")).into();
    rules.push(rule(WARNING_RULE, "Something may be a memory bug.", "warning"));

    let notification = |level: &str, text: &str| json!({ "level": level, "message": message(text) });
    let failures = report.failures.iter().map(|failure| notification("error", &failure.message));
    let remarks = wording::summary(report).into_iter().map(|remark| {
        let level = if remark.remedy.is_some() { "warning" } else { "note" };
        notification(level, &format!("{}: {}", remark.topic, remark.text))
    });
    let mut about = json!({
        "tool": { "driver": { "name": "capsan", "version": report.version, "rules": rules } },
        "invocations": [{
            "executionSuccessful": report.failures.is_empty(),
            "toolExecutionNotifications": failures.chain(remarks).collect::<Vec<_>>(),
        }],
    });
    if let Some(base) = &style.base {
        let uri = format!("file://{}/", encode(base.trim_end_matches('/')));
        about["originalUriBaseIds"] = json!({ "SRCROOT": { "uri": uri } });
    }
    let runs = [Run { about, results: Results { report, style } }];
    let log = Log { schema: "https://json.schemastore.org/sarif-2.1.0.json", version: "2.1.0", runs };
    serde_json::to_string_pretty(&log).expect("the log has only string keys") + "\n"
}

#[derive(Serialize)]
struct Log<'a> {
    #[serde(rename = "$schema")]
    schema: &'static str,
    version: &'static str,
    runs: [Run<'a>; 1],
}

#[derive(Serialize)]
struct Run<'a> {
    #[serde(flatten)]
    about: Value,
    results: Results<'a>,
}

/// Built one at a time as they are written, since each takes far more memory as a tree than as text.
struct Results<'a> {
    report: &'a Report,
    style: &'a Style,
}

impl Serialize for Results<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Results { report, style } = self;
        let findings = report.findings.iter().map(|each| finding(each, style));
        let warnings =
            report.warnings.iter().map(|each| result(WARNING_RULE, "warning", &wording::warning(each), style));
        let suppressed = report.suppressed.iter().map(|each| {
            let mut result = finding(each, style);
            result["suppressions"] = json!([{ "kind": "external" }]);
            result
        });
        serializer.collect_seq(findings.chain(warnings).chain(suppressed))
    }
}

fn finding(finding: &Finding, style: &Style) -> Value {
    let mut result = result(finding.kind.name(), "error", &wording::finding(finding), style);
    result["locations"] = finding.shown_frame().map(|frame| location(frame, style)).into_iter().collect();
    result["occurrenceCount"] = finding.count.max(1).into();
    result
}

fn result(rule: &str, level: &str, story: &Story, style: &Style) -> Value {
    let lines: Vec<_> = [&story.title].into_iter().chain(&story.notes).chain(&story.help).map(String::as_str).collect();
    let related = story.places.iter().enumerate().filter_map(|(id, (caption, frames))| {
        let mut location = location(Frame::shown(frames)?, style);
        location["id"] = id.into();
        location["message"] = message(caption);
        Some(location)
    });
    let stacks = [("it happened here", story.frames)].into_iter();
    let stacks = stacks.chain(story.places.iter().map(|(caption, frames)| (caption.as_str(), *frames)));
    let stacks = stacks.filter(|(_, frames)| !frames.is_empty()).map(|(caption, frames)| {
        let frames: Vec<_> = frames.iter().map(|frame| json!({ "location": location(frame, style) })).collect();
        json!({ "message": message(caption), "frames": frames })
    });
    json!({
        "ruleId": rule,
        "level": level,
        "message": message(&lines.join("\n")),
        "locations": Frame::shown(story.frames).map(|frame| location(frame, style)).into_iter().collect::<Vec<_>>(),
        "relatedLocations": related.collect::<Vec<_>>(),
        "stacks": stacks.collect::<Vec<_>>(),
    })
}

/// In SARIF's plain text, brackets start links and braces start placeholders.
fn message(text: &str) -> Value {
    json!({ "text": text.replace('[', "\\[").replace(']', "\\]").replace('{', "{{").replace('}', "}}") })
}

fn location(frame: &Frame, style: &Style) -> Value {
    let mut location = json!({});
    if let Some(function) = &frame.function {
        location["logicalLocations"] = json!([{ "fullyQualifiedName": function, "kind": "function" }]);
    }
    if let Some(path) = frame.file.as_ref().or(frame.module.as_ref()).map(|path| style.relative(path)) {
        let artifact = match &style.base {
            _ if path.starts_with('/') => json!({ "uri": format!("file://{}", encode(path)) }),
            Some(_) => json!({ "uri": encode(path), "uriBaseId": "SRCROOT" }),
            None => json!({ "uri": encode(path) }),
        };
        location["physicalLocation"] = json!({ "artifactLocation": artifact });
        if let Some(line) = frame.line.filter(|line| *line > 0) {
            location["physicalLocation"]["region"] = json!({ "startLine": line });
        }
    }
    location
}

/// Percent-encodes a path for a URI.
fn encode(path: &str) -> String {
    path.bytes().fold(String::new(), |mut uri, byte| {
        if byte.is_ascii_alphanumeric() || b"/-._~".contains(&byte) {
            uri.push(char::from(byte));
        } else {
            let _ = write!(uri, "%{byte:02X}");
        }
        uri
    })
}
