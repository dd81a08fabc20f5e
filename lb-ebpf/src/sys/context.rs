//! Access to a program's context.

/// Reads or writes a 32-bit field of a program's context, or a word of an array there.
///
/// The verifier replaces such a load with one of the real, wider field. That works only if the
/// compiler neither moves the context pointer nor treats the result as 32 bits, hence the assembly.
macro_rules! context {
    ($pointer:expr, $type:ident . $field:ident $([$word:literal])?) => {{
        let pointer: *mut $type = $pointer;
        let value: usize;
        // SAFETY: the verifier checks every access to a context.
        unsafe {
            core::arch::asm!(
                "{value} = *(u32 *)({pointer} + {offset})",
                value = lateout(reg) value,
                pointer = in(reg) pointer,
                offset = const core::mem::offset_of!($type, $field) $(+ $word * size_of::<u32>())?,
                options(readonly, nostack),
            );
        }
        value
    }};
    ($pointer:expr, $type:ident . $field:ident $([$word:literal])? = $value:expr) => {{
        let (pointer, value): (*mut $type, usize) = ($pointer, $value);
        // SAFETY: the verifier checks every access to a context.
        unsafe {
            core::arch::asm!(
                "*(u32 *)({pointer} + {offset}) = {value}",
                value = in(reg) value,
                pointer = in(reg) pointer,
                offset = const core::mem::offset_of!($type, $field) $(+ $word * size_of::<u32>())?,
                options(nostack),
            );
        }
    }};
}
pub(crate) use context;
