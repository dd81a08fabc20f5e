//! Access to a map of any layout version, and in batches. aya offers neither.
//!
//! A value grows only at its end, where zero means "as before". So a value of another version is
//! read by padding it with zeros or cutting it off, and written likewise.

#![expect(unsafe_code, reason = "raw system calls")]

use std::{
    fmt, io,
    os::fd::{AsFd, AsRawFd as _, BorrowedFd, OwnedFd},
    path::Path,
};

use anyhow::{Context as _, Result, ensure};
use aya::maps::MapData;
use aya_obj::generated::{bpf_cmd, bpf_map_type};
use bytemuck::Pod;

use super::sys;

/// What a map was created with.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Shape {
    pub map_type: u32,
    pub key_size: u32,
    pub value_size: u32,
    pub max_entries: u32,
    pub flags: u32,
}

impl Shape {
    pub(super) fn is(self, map_type: bpf_map_type) -> bool {
        self.map_type == map_type as u32
    }

    /// The distance between two values in a mapped array, and between two CPUs' copies of a value.
    pub(super) fn stride(self) -> usize {
        (self.value_size as usize).next_multiple_of(8)
    }

    /// How many copies of a value the system calls pass, and the length of each.
    fn copies(self) -> Result<(usize, usize)> {
        if self.is(bpf_map_type::BPF_MAP_TYPE_PERCPU_ARRAY) {
            return Ok((aya::util::nr_cpus().map_err(|(_, error)| error)?, self.stride()));
        }
        Ok((1, self.value_size as usize))
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { map_type, key_size, value_size, max_entries, flags } = self;
        write!(
            out,
            "type {map_type} with {max_entries} entries, keys of {key_size} bytes, values of {value_size} and flags {flags:#x}"
        )
    }
}

/// Reads a value of any layout version.
pub(super) fn from_any_layout<T: Pod>(bytes: &[u8]) -> T {
    let mut value = T::zeroed();
    let length = bytes.len().min(size_of::<T>());
    bytemuck::bytes_of_mut(&mut value)[..length].copy_from_slice(&bytes[..length]);
    value
}

fn resized(bytes: &[u8], length: usize) -> impl Iterator<Item = u8> {
    bytes.iter().copied().chain(std::iter::repeat(0)).take(length)
}

pub(super) struct RawMap {
    descriptor: OwnedFd,
    shape: Shape,
}

impl AsFd for RawMap {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

impl RawMap {
    pub(super) fn of(map: &MapData) -> Result<Self> {
        let info = map.info()?;
        let shape = Shape {
            map_type: info.map_type()? as u32,
            key_size: info.key_size(),
            value_size: info.value_size(),
            max_entries: info.max_entries(),
            flags: info.map_flags(),
        };
        Ok(Self { descriptor: map.fd().as_fd().try_clone_to_owned()?, shape })
    }

    pub(super) fn from_pin(path: &Path) -> Result<Self> {
        let open = || Self::of(&MapData::from_pin(path)?);
        open().with_context(|| format!("cannot open {}", path.display()))
    }

    pub(super) fn create(shape: Shape) -> Result<Self> {
        let mut create = sys::attributes();
        create.__bindgen_anon_1.map_type = shape.map_type;
        create.__bindgen_anon_1.key_size = shape.key_size;
        create.__bindgen_anon_1.value_size = shape.value_size;
        create.__bindgen_anon_1.max_entries = shape.max_entries;
        create.__bindgen_anon_1.map_flags = shape.flags;
        // SAFETY: there is no pointer, and the command returns a descriptor.
        let descriptor = unsafe { sys::bpf_open(bpf_cmd::BPF_MAP_CREATE, &mut create) };
        Ok(Self { descriptor: descriptor.context("cannot create a map")?, shape })
    }

    pub(super) fn shape(&self) -> Shape {
        self.shape
    }

    /// The value for `key`, if there is one.
    pub(super) fn get<V: Pod>(&self, key: &impl Pod) -> Result<Option<V>> {
        let mut value = vec![0; self.shape.value_size as usize];
        match self.access(bpf_cmd::BPF_MAP_LOOKUP_ELEM, bytemuck::bytes_of(key), &mut value) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            result => Ok(result.map(|()| Some(from_any_layout(&value)))?),
        }
    }

    /// An element of an array.
    pub(super) fn at<V: Pod>(&self, index: u32) -> Result<V> {
        self.get(&index)?.with_context(|| format!("a map has no element {index}"))
    }

    pub(super) fn set(&self, key: &impl Pod, value: &impl Pod) -> Result<()> {
        let value = resized(bytemuck::bytes_of(value), self.shape.value_size as usize);
        let (key, mut value) = (bytemuck::bytes_of(key), value.collect::<Vec<_>>());
        Ok(self.access(bpf_cmd::BPF_MAP_UPDATE_ELEM, key, &mut value)?)
    }

    /// Removes a key from a hash map, if it is there.
    pub(super) fn remove(&self, key: &impl Pod) -> Result<()> {
        match self.access(bpf_cmd::BPF_MAP_DELETE_ELEM, bytemuck::bytes_of(key), &mut []) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error.into()),
            _ => Ok(()),
        }
    }

    fn access(&self, command: bpf_cmd, key: &[u8], value: &mut [u8]) -> io::Result<()> {
        assert!(
            key.len() == self.shape.key_size as usize
                && !self.shape.is(bpf_map_type::BPF_MAP_TYPE_PERCPU_ARRAY)
        );
        let mut element = sys::attributes();
        element.__bindgen_anon_2.map_fd = self.descriptor.as_raw_fd().cast_unsigned();
        element.__bindgen_anon_2.key = key.as_ptr() as u64;
        if !value.is_empty() {
            element.__bindgen_anon_2.__bindgen_anon_1.value = value.as_mut_ptr() as u64;
        }
        // SAFETY: the key, and the value if the command takes one, have the map's sizes.
        unsafe { sys::bpf(command, &mut element) }.map(drop)
    }

    /// Sets many entries in one call. The keys lie side by side, and so do the values.
    pub(super) fn set_all(&self, keys: &[u8], values: &[u8]) -> Result<()> {
        let (count, (copies, length)) =
            (keys.len() / self.shape.key_size as usize, self.shape.copies()?);
        assert_eq!(values.len(), count * copies * length);
        let mut batch = sys::attributes();
        batch.batch.map_fd = self.descriptor.as_raw_fd().cast_unsigned();
        batch.batch.keys = keys.as_ptr() as u64;
        batch.batch.values = values.as_ptr() as u64;
        batch.batch.count = count.try_into()?;
        // SAFETY: the kernel only reads the buffers, which have `count` keys and values.
        Ok(unsafe { sys::bpf(bpf_cmd::BPF_MAP_UPDATE_BATCH, &mut batch) }.map(drop)?)
    }

    /// All keys, side by side, and all values.
    pub(super) fn get_all(&self) -> Result<(Vec<u8>, Vec<u8>)> {
        let (key_size, (copies, length)) = (self.shape.key_size as usize, self.shape.copies()?);
        let capacity = self.shape.max_entries as usize;
        let (mut keys, mut values) =
            (vec![0; capacity * key_size], vec![0; capacity * copies * length]);
        let mut cursor = vec![0_u8; key_size.max(size_of::<u32>())];
        let mut batch = sys::attributes();
        batch.batch.map_fd = self.descriptor.as_raw_fd().cast_unsigned();
        batch.batch.out_batch = cursor.as_mut_ptr() as u64;
        batch.batch.keys = keys.as_mut_ptr() as u64;
        batch.batch.values = values.as_mut_ptr() as u64;
        batch.batch.count = self.shape.max_entries;
        // SAFETY: the buffers have room for `count` keys and values, and the cursor for a key or a bucket.
        match unsafe { sys::bpf(bpf_cmd::BPF_MAP_LOOKUP_BATCH, &mut batch) } {
            // That error only says that the batch reached the end of the map.
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error.into()),
            _ => {}
        }
        // SAFETY: any bytes are a valid number.
        let count = unsafe { batch.batch.count } as usize;
        keys.truncate(count * key_size);
        values.truncate(count * copies * length);
        Ok((keys, values))
    }

    /// Copies every entry to a map of the same type and key. A shorter array takes those that fit.
    pub(super) fn copy_to(&self, target: &Self) -> Result<()> {
        let (from, to) = (self.shape, target.shape);
        ensure!(
            (from.map_type, from.key_size) == (to.map_type, to.key_size),
            "a map of {from} cannot become one of {to}"
        );
        let (mut keys, values) = self.get_all()?;
        if to.is(bpf_map_type::BPF_MAP_TYPE_ARRAY) || to.is(bpf_map_type::BPF_MAP_TYPE_PERCPU_ARRAY)
        {
            keys.truncate(to.max_entries as usize * to.key_size as usize);
        }
        let ((copies, old_length), (_, new_length)) = (from.copies()?, to.copies()?);
        let mut converted = vec![0; keys.len() / to.key_size as usize * copies * new_length];
        let common = old_length.min(new_length);
        for (new, old) in converted.chunks_mut(new_length).zip(values.chunks(old_length)) {
            new[..common].copy_from_slice(&old[..common]);
        }
        target.set_all(&keys, &converted)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_of_another_layout_is_padded_or_cut_at_its_end() {
        assert_eq!(from_any_layout::<[u8; 4]>(&[1, 2]), [1, 2, 0, 0]);
        assert_eq!(from_any_layout::<[u8; 2]>(&[1, 2, 3, 4]), [1, 2]);
    }
}
