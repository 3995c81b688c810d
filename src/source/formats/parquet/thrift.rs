//! Just enough of Thrift's compact protocol to find sizes in footers and page headers.
//!
//! The parquet crate keeps page headers private and decodes a footer only whole, so it cannot say
//! what something will take before allocating it.

pub(super) const I64: u8 = 6;
pub(super) const BINARY: u8 = 8;
pub(super) const LIST: u8 = 9;
pub(super) const STRUCT: u8 = 12;
const MAX_DEPTH: usize = 32;

/// Every method gives `None` where the bytes end too soon or make no sense.
pub(super) struct Thrift<'a> {
    bytes: &'a [u8],
    pub position: usize,
    depth: usize,
}

impl<'a> Thrift<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, position: 0, depth: 0 }
    }

    pub fn take(&mut self, len: usize) -> Option<&'a [u8]> {
        let taken = self.bytes.get(self.position..)?.get(..len)?;
        self.position += len;
        Some(taken)
    }

    pub fn varint(&mut self) -> Option<u64> {
        let mut value = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.take(1)?[0];
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Some(value);
            }
        }
        None
    }

    pub fn int(&mut self) -> Option<i64> {
        self.varint().map(|zigzag| (zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
    }

    /// An integer that may not be negative.
    pub fn size(&mut self) -> Option<u64> {
        self.int()?.try_into().ok()
    }

    /// Calls `field` with the id and type of each field of a struct. It must read or skip the
    /// value.
    pub fn fields(
        &mut self,
        mut field: impl FnMut(&mut Self, i64, u8) -> Option<()>,
    ) -> Option<()> {
        self.nested(|this| {
            let mut id = 0i64;
            loop {
                let byte = this.take(1)?[0];
                if byte & 15 == 0 {
                    return Some(());
                }
                id = if byte >> 4 == 0 { this.int()? } else { id.checked_add((byte >> 4).into())? };
                field(this, id, byte & 15)?;
            }
        })
    }

    /// Calls `item` with the type of each item of a list.
    pub fn items(&mut self, mut item: impl FnMut(&mut Self, u8) -> Option<()>) -> Option<()> {
        self.nested(|this| {
            let byte = this.take(1)?[0];
            let count = if byte >> 4 == 15 { this.varint()? } else { (byte >> 4).into() };
            (0..count).try_for_each(|_| item(this, byte & 15))
        })
    }

    pub fn skip(&mut self, kind: u8) -> Option<()> {
        match kind {
            1 | 2 => Some(()),
            3 => self.take(1).map(drop),
            4..=6 => self.varint().map(drop),
            7 => self.take(8).map(drop),
            8 => self.varint().and_then(|len| self.take(len.try_into().ok()?)).map(drop),
            // A boolean takes a byte in a list, and none in a struct.
            LIST | 10 => self.items(|this, kind| this.skip(if kind <= 2 { 3 } else { kind })),
            STRUCT => self.fields(|this, _, kind| this.skip(kind)),
            13 => self.take(16).map(drop),
            _ => None,
        }
    }

    fn nested(&mut self, read: impl FnOnce(&mut Self) -> Option<()>) -> Option<()> {
        self.depth += 1;
        (self.depth <= MAX_DEPTH).then(|| read(self))??;
        self.depth -= 1;
        Some(())
    }
}
