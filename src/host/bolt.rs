//! Reads the buckets of a bbolt file, which is the format of etcd's database. It holds one page in memory at a time.

use std::cell::Cell;
use std::fs::File;
use std::os::unix::fs::FileExt;

const MAGIC: u32 = 0xED0C_DAED;
const HEADER_BYTES: usize = 16;
const ELEMENT_BYTES: usize = 16;
const BRANCH: u16 = 1;
const LEAF: u16 = 2;

/// Gets a key and its value.
type Visitor<'a> = dyn FnMut(&[u8], &[u8]) -> Option<()> + 'a;

/// Every method returns `None` for a file that is damaged.
pub struct Database<'a> {
    file: &'a File,
    page_bytes: u64,
    root: u64,
    /// How much may still be read. It ends a walk of pages that point at each other.
    budget: Cell<u64>,
}

fn bytes_at<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

fn u32_at(bytes: &[u8], at: usize) -> Option<usize> {
    bytes_at(bytes, at).map(|bytes| u32::from_le_bytes(bytes) as usize)
}

fn u64_at(bytes: &[u8], at: usize) -> Option<u64> {
    bytes_at(bytes, at).map(u64::from_le_bytes)
}

impl<'a> Database<'a> {
    /// etcd writes a snapshot's newest transaction into the first of its two meta pages.
    pub fn open(file: &'a File) -> Option<Self> {
        let mut meta = [0; 48];
        file.read_exact_at(&mut meta, 0).ok()?;
        let (page_bytes, root) = (u32_at(&meta, 24)? as u64, u64_at(&meta, 32)?);
        let budget = Cell::new(file.metadata().ok()?.len().saturating_mul(2));
        (u32_at(&meta, 16)? == MAGIC as usize && page_bytes >= 512).then_some(Self { file, page_bytes, root, budget })
    }

    fn page(&self, id: u64) -> Option<Vec<u8>> {
        let (mut header, offset) = ([0; HEADER_BYTES], id.checked_mul(self.page_bytes)?);
        self.file.read_exact_at(&mut header, offset).ok()?;
        let length = (u32_at(&header, 12)? as u64 + 1).checked_mul(self.page_bytes)?;
        self.budget.set(self.budget.get().checked_sub(length)?);
        let mut page = vec![0; length.try_into().ok()?];
        self.file.read_exact_at(&mut page, offset).ok().map(|()| page)
    }

    fn walk(&self, mut page: Vec<u8>, visit: &mut Visitor) -> Option<()> {
        let mut pending = Vec::new();
        loop {
            let [kind, count] = [bytes_at(&page, 8)?, bytes_at(&page, 10)?].map(u16::from_le_bytes);
            let elements = (0..usize::from(count)).map(|index| HEADER_BYTES + index * ELEMENT_BYTES);
            match kind {
                BRANCH => pending.extend(elements.rev().map(|at| u64_at(&page, at + 8)).collect::<Option<Vec<_>>>()?),
                LEAF => {
                    for at in elements {
                        let (key, rest) =
                            page.get(at + u32_at(&page, at + 4)?..)?.split_at_checked(u32_at(&page, at + 8)?)?;
                        visit(key, rest.get(..u32_at(&page, at + 12)?)?)?;
                    }
                }
                _ => return None,
            }
            let Some(next) = pending.pop() else { return Some(()) };
            page = self.page(next)?;
        }
    }

    /// Calls `visit` with each key and value of a top-level bucket, in the order of the keys. An absent bucket is empty.
    pub fn each(&self, bucket: &str, mut visit: impl FnMut(&[u8], &[u8]) -> Option<()>) -> Option<()> {
        self.walk(self.page(self.root)?, &mut |name, value| match u64_at(value, 0) {
            _ if name != bucket.as_bytes() => Some(()),
            // A small bucket has its only page inline.
            Some(0) => self.walk(value.get(16..)?.to_vec(), &mut visit),
            root => self.walk(self.page(root?)?, &mut visit),
        })
    }
}
