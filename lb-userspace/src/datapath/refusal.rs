//! The error of a program that the kernel refuses: one line, with the verifier's log apart.

use std::fmt;

use aya::programs::ProgramError;

/// How the summary of its work may start, which the verifier writes after its complaint.
const SUMMARY: [&str; 2] = ["verification time ", "processed "];

#[derive(Debug)]
pub(crate) struct Refusal {
    program: String,
    cause: String,
    log: String,
}

impl Refusal {
    pub(super) fn new(program: &str, error: &ProgramError) -> Self {
        let (log, otherwise) = match error {
            ProgramError::LoadError { io_error, verifier_log } => {
                (verifier_log.to_string(), io_error.to_string())
            }
            error => (String::new(), error.to_string()),
        };
        let cause = complaint(&log).map_or(otherwise, str::to_owned);
        Self { program: program.to_owned(), cause, log }
    }

    /// All that the verifier said, which may be megabytes, or nothing.
    pub(crate) fn log(&self) -> &str {
        &self.log
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "the kernel refuses the program {}: {}", self.program, self.cause)
    }
}

impl std::error::Error for Refusal {}

fn complaint(log: &str) -> Option<&str> {
    let is_summary = |line: &str| SUMMARY.iter().any(|start| line.starts_with(start));
    log.lines()
        .map(str::trim)
        .take_while(|line| !is_summary(line))
        .filter(|line| !line.is_empty())
        .last()
}

#[cfg(test)]
mod tests {
    use aya_obj::VerifierLog;

    use super::*;

    fn refusal(log: &str) -> Refusal {
        let io_error = std::io::Error::from_raw_os_error(libc::EACCES);
        let verifier_log = VerifierLog::new(log.to_owned());
        Refusal::new("apilb_xdp", &ProgramError::LoadError { io_error, verifier_log })
    }

    #[test]
    fn the_line_is_the_verifiers_complaint_or_else_the_error_number() {
        let log = "0: (bf) r6 = r1\n41: (85) call pc+900\n\
                   invalid indirect read from stack R2 off -128+49 size 64\n\
                   verification time 80 usec\nstack depth 128+0\nprocessed 42 insns (limit 1000000)\n";
        assert_eq!(
            refusal(log).to_string(),
            "the kernel refuses the program apilb_xdp: invalid indirect read from stack R2 off -128+49 size 64"
        );
        assert_eq!(refusal(log).log(), log);
        assert!(refusal("").to_string().ends_with("Permission denied (os error 13)"));
    }
}
