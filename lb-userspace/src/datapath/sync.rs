//! Writes to a map only what differs from the agent's copy of it.

use std::collections::BTreeMap;

use anyhow::Result;

/// Makes `written` equal `wanted`, and has `set` make each change in the kernel. Removals go first.
pub(super) fn sync<K: Copy + Ord, V: Copy + PartialEq>(
    written: &mut BTreeMap<K, V>,
    wanted: &BTreeMap<K, V>,
    mut set: impl FnMut(K, Option<V>) -> Result<()>,
) -> Result<()> {
    for gone in written.keys().filter(|key| !wanted.contains_key(key)).copied().collect::<Vec<_>>()
    {
        set(gone, None)?;
        written.remove(&gone);
    }
    for (&key, &value) in wanted {
        if written.get(&key) != Some(&value) {
            set(key, Some(value))?;
            written.insert(key, value);
        }
    }
    Ok(())
}
