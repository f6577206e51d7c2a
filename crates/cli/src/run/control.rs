//! The socket over which the pytest plugin asks what was found during a test.
//!
//! A client connects to `$CAPSAN_RUN/findings`, sends its process id, a space and the test's name, and shuts its
//! side. The answer is the text of each finding that it or its descendants made since it last asked.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::Duration;

use super::collect::Collector;

/// A client that stops halfway must not hold up the run.
const PATIENCE: Duration = Duration::from_secs(10);
const LONGEST_QUESTION: u64 = 1 << 20;

pub struct Control(UnixListener);

pub struct Question {
    stream: UnixStream,
    process: u32,
    test: String,
}

impl Control {
    pub fn bind(folder: &Path) -> io::Result<Self> {
        let listener = UnixListener::bind(folder.join("findings"))?;
        listener.set_nonblocking(true)?;
        Ok(Self(listener))
    }

    /// The questions that are waiting.
    pub fn questions(&self) -> Vec<Question> {
        self.0.incoming().map_while(Result::ok).filter_map(Question::read).collect()
    }
}

impl AsFd for Control {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Question {
    pub fn answer(mut self, collector: &mut Collector) {
        // A client that has gone loses only its copy: the findings are in the report.
        let _ = self.stream.write_all(collector.claim(self.process, &self.test).as_bytes());
    }

    fn read(stream: UnixStream) -> Option<Self> {
        stream.set_read_timeout(Some(PATIENCE)).and(stream.set_write_timeout(Some(PATIENCE))).ok()?;
        let text = io::read_to_string((&stream).take(LONGEST_QUESTION)).ok()?;
        let (process, test) = text.split_once(' ')?;
        Some(Self { process: process.parse().ok()?, test: test.to_owned(), stream })
    }
}
