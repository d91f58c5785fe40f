//! As much of the format of DNS messages (RFC 1035) as queries and updates need.

use anyhow::{Context, Result, ensure};

pub const IN: u16 = 1;
pub const NONE: u16 = 254;
pub const ANY: u16 = 255;
const LONGEST_NAME: usize = 255;

pub struct Record {
    pub name: String,
    pub kind: u16,
    pub class: u16,
    pub ttl: u32,
    pub data: Vec<u8>,
}

impl Record {
    pub fn bytes(&self) -> Vec<u8> {
        [
            &name(&self.name)[..],
            &self.kind.to_be_bytes(),
            &self.class.to_be_bytes(),
            &self.ttl.to_be_bytes(),
            &sized(&self.data),
        ]
        .concat()
    }
}

/// Each after its length. None is longer than 255 bytes.
pub fn strings<'a>(all: impl Iterator<Item = &'a str>) -> Vec<u8> {
    (all.flat_map(|it| [it.len() as u8].into_iter().chain(it.bytes()))).collect()
}

pub fn name(name: &str) -> Vec<u8> {
    strings(name.split('.').chain([""]))
}

/// After its length, which fits two bytes.
pub fn sized(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u16).to_be_bytes()[..], bytes].concat()
}

/// In an update the question is the zone, and the sections are prerequisites and changes.
pub fn message(id: u16, opcode: u16, question: (&str, u16), sections: [&[Record]; 2]) -> Vec<u8> {
    let [first, second] = sections.map(|it| it.len() as u16);
    let head = [id, opcode << 11, 1, first, second, 0];
    let mut bytes = Vec::from_iter(head.into_iter().flat_map(u16::to_be_bytes));
    bytes.extend(name(question.0));
    bytes.extend([question.1, IN].into_iter().flat_map(u16::to_be_bytes));
    bytes.extend(sections.into_iter().flatten().flat_map(Record::bytes));
    bytes
}

pub struct Reply {
    pub code: u16,
    pub is_authoritative: bool,
    pub answers: Vec<Record>,
    /// The last additional record, and where it starts.
    pub last: Option<(usize, Record)>,
}

impl Reply {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let mut reader = Reader::new(bytes);
        let (_id, flags) = (reader.u16()?, reader.u16()?);
        ensure!(flags & 0x8200 == 0x8000, "it is not a whole reply");
        let (questions, answers) = (reader.u16()?, reader.u16()?);
        let (authorities, additions) = (reader.u16()?, reader.u16()?);
        for _ in 0..questions {
            reader.name()?;
            reader.take(4)?;
        }
        let answers: Result<_> = (0..answers).map(|_| reader.record()).collect();
        let mut reply = Self {
            code: flags & 0xf,
            is_authoritative: flags & 0x400 != 0,
            answers: answers?,
            last: None,
        };
        for _ in 0..authorities {
            reader.record()?;
        }
        for _ in 0..additions {
            reply.last = Some((reader.at, reader.record()?));
        }
        Ok(reply)
    }
}

pub struct Reader<'a> {
    bytes: &'a [u8],
    at: usize,
}

impl<'a> Reader<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, at: 0 }
    }

    pub fn is_done(&self) -> bool {
        self.at == self.bytes.len()
    }

    pub fn take(&mut self, length: usize) -> Result<&'a [u8]> {
        let taken = self.bytes.get(self.at..self.at + length);
        self.at += length;
        taken.context("it ends too soon")
    }

    pub fn u16(&mut self) -> Result<u16> {
        Ok(u16::from_be_bytes(self.take(2)?.try_into()?))
    }

    pub fn sized(&mut self) -> Result<&'a [u8]> {
        let length = self.u16()?;
        self.take(length.into())
    }

    pub fn string(&mut self) -> Result<String> {
        let length = self.take(1)?[0];
        Ok(String::from_utf8_lossy(self.take(length.into())?).into_owned())
    }

    /// In lower case, with no final dot.
    pub fn name(&mut self) -> Result<String> {
        let (mut labels, mut end, mut length) = (Vec::new(), None, 1);
        // The bound ends a loop of pointers.
        for _ in 0..LONGEST_NAME {
            if self.bytes.get(self.at).is_some_and(|it| *it >= 0xc0) {
                let target = self.u16()? & 0x3fff;
                end.get_or_insert(self.at);
                self.at = target.into();
                continue;
            }
            let (start, label) = (self.at, self.string()?);
            if label.is_empty() {
                self.at = end.unwrap_or(self.at);
                return Ok(labels.join(".").to_ascii_lowercase());
            }
            length += self.at - start;
            ensure!(length <= LONGEST_NAME, "a name in it is too long");
            labels.push(label);
        }
        anyhow::bail!("a name in it has no end")
    }

    fn record(&mut self) -> Result<Record> {
        Ok(Record {
            name: self.name()?,
            kind: self.u16()?,
            class: self.u16()?,
            ttl: u32::from_be_bytes(self.take(4)?.try_into()?),
            data: self.sized()?.to_vec(),
        })
    }
}
