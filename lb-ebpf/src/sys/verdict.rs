//! What the programs decide about a frame.

use lb_common::counters::DropReason;

/// What became of a frame. A refused frame has a [`DropReason`] too, though it leaves as a RST.
pub(crate) type Verdict = Result<Outcome, DropReason>;

/// What became of a frame that was not dropped.
///
/// No variant has a field: the compiler computes with the unset fields of the others, in registers
/// that the verifier will not let it read.
#[derive(Clone, Copy)]
pub(crate) enum Outcome {
    /// The frame is not ours, and is untouched.
    Foreign,
    /// The frame is ours, and XDP left it untouched for tc.
    Deferred,
    /// The frame got NAT on its way to or from this host's own stack.
    Local,
    /// The frame is of a straight connection to a backend. It was tracked, and is untouched.
    Guarded,
    /// The same, but its connection has no established entry.
    Unguarded,
    /// The frame got NAT, and was sent on.
    Forwarded,
    /// The host sent the frame, and egress redirected it to ingress without NAT.
    Looped,
    /// The frame is an ICMP error that got NAT, and was passed on.
    Relayed,
    /// The frame was rebuilt into the client's SYN, and is recirculated.
    Retried,
    /// The frame is a pod's SYN, and is left to the node's policy.
    Asked,
    /// The frame showed that the policy admits a pod's SYN. It was rebuilt into that, and is recirculated.
    Admitted,
    /// The frame is a copy that was rebuilt into a report, and goes on to the entry node.
    Reporting,
    /// The frame is a report, a test, or a refusal that was reported instead. It has done its work.
    Consumed,
}

/// The result of a step that may either take a frame over or leave it to the caller.
#[derive(Clone, Copy, PartialEq)]
#[repr(u32)]
pub(crate) enum Attempt {
    /// The frame is untouched.
    Declined,
    /// The frame is rewritten and sent.
    Sent,
    /// The frame may be half rewritten, and must be dropped.
    Failed,
}

/// What the fast path has done with a frame.
#[derive(Clone, Copy, PartialEq)]
#[repr(u32)]
pub(crate) enum Fast {
    /// Nothing.
    Declined,
    /// Nothing, but the fast path for local clients may take it.
    ForLocalClient,
    /// It is tracked, and untouched.
    Guarded,
    /// It is rewritten, and goes on to the stack or by the host's route.
    Local,
    /// It is rewritten, and sent back through the interface that it came in on.
    Sent,
    /// It is rewritten, and sent through another.
    Redirected,
    /// It may be half rewritten, and must be dropped.
    Failed,
}
