//! Reading one file by TFTP (RFC 1350), with the options of RFCs 2348, 2349 and 7440.

use std::ops::RangeInclusive;
use std::time::Duration;

pub const PORT: u16 = 69;
/// Of IP, UDP and TFTP, before a block.
pub const HEADERS: u16 = 32;
const MOST_WINDOW: u64 = 16;
const MOST_SECONDS: u64 = 10;
/// How often in a row a silent client is sent the same again.
const MOST_REPEATS: u32 = 10;

#[derive(Debug)]
pub struct Request {
    pub file: Vec<u8>,
    options: Vec<(String, u64)>,
}

/// `Err` is the packet that refuses it. What is no request gets no answer.
pub fn request(packet: &[u8]) -> Option<Result<Request, Vec<u8>>> {
    let rest = match packet {
        [0, 1, rest @ ..] => rest,
        [0, 2, ..] => return Some(Err(error(2, "this server takes no files"))),
        _ => return None,
    };
    let mut words = rest.split(|byte| *byte == 0);
    let (file, mode) = (words.next()?, words.next()?);
    if !mode.eq_ignore_ascii_case(b"octet") {
        return Some(Err(error(4, "use the mode octet")));
    }
    let mut options = Vec::new();
    while let Some((name, value)) = words.next().zip(words.next()) {
        let name = String::from_utf8_lossy(name).to_ascii_lowercase();
        let value = String::from_utf8_lossy(value).parse().ok();
        let is_new = options.iter().all(|(other, _)| *other != name);
        options.extend(value.filter(|_| is_new).map(|value| (name, value)));
    }
    let file = file.strip_prefix(b"/").unwrap_or(file).to_vec();
    Some(Ok(Request { file, options }))
}

pub fn error(code: u8, text: &str) -> Vec<u8> {
    [&[0, 5, 0, code], text.as_bytes(), &[0]].concat()
}

#[derive(Debug, PartialEq, Eq)]
pub enum Step {
    /// Send [`Transfer::window`].
    Send,
    Wait,
    Done,
    /// Firmware ends its first transfer so, once it knows the size.
    Declined,
    TimedOut,
}

/// The sender's side. Block 0 stands for the answer to the options.
#[derive(Debug)]
pub struct Transfer {
    pub patience: Duration,
    size: u64,
    block_size: u64,
    window_size: u64,
    agreed: Vec<u8>,
    /// The first block that is not acknowledged. On the wire, numbers roll over to 0.
    next: u64,
    repeats: u32,
}

impl Transfer {
    /// `most_block` is what fits in one frame.
    pub fn new(request: &Request, size: u64, most_block: u16) -> Self {
        let (mut block_size, mut window_size, mut seconds) = (512, 1, 1);
        let mut agreed = Vec::new();
        for (name, asked) in &request.options {
            let (setting, value) = match (name.as_str(), *asked) {
                ("blksize", 8..) => (&mut block_size, *asked.min(&most_block.max(8).into())),
                ("windowsize", 1..) => (&mut window_size, *asked.min(&MOST_WINDOW)),
                ("timeout", 1..=MOST_SECONDS) => (&mut seconds, *asked),
                ("tsize", _) => (&mut 0, size),
                _ => continue,
            };
            *setting = value;
            agreed.extend(format!("{name}\0{value}\0").bytes());
        }
        Self {
            patience: Duration::from_secs(seconds),
            size,
            block_size,
            window_size,
            next: agreed.is_empty().into(),
            agreed,
            repeats: 0,
        }
    }

    fn last(&self) -> u64 {
        self.size / self.block_size + 1
    }

    pub fn window(&self) -> RangeInclusive<u64> {
        match self.next {
            0 => 0..=0,
            next => next..=self.last().min(next + self.window_size - 1),
        }
    }

    /// `read` fills a buffer from a place in the file.
    pub fn packet(&self, block: u64, read: impl FnOnce(u64, &mut [u8])) -> Vec<u8> {
        let Some(before) = block.checked_sub(1) else {
            return [&[0, 6], &self.agreed[..]].concat();
        };
        let at = before * self.block_size;
        let mut packet = [[0, 3], (block as u16).to_be_bytes()].concat();
        packet.resize(
            4 + self.size.saturating_sub(at).min(self.block_size) as usize,
            0,
        );
        read(at, &mut packet[4..]);
        packet
    }

    pub fn on_packet(&mut self, packet: &[u8]) -> Step {
        let number = match packet {
            [0, 4, high, low, ..] => u16::from_be_bytes([*high, *low]),
            [0, 5, ..] => return Step::Declined,
            _ => return Step::Wait,
        };
        // To answer a repeated acknowledgement would double all that follows.
        match self.window().find(|block| *block as u16 == number) {
            None => Step::Wait,
            Some(block) if block == self.last() => Step::Done,
            Some(block) => {
                (self.next, self.repeats) = (block + 1, 0);
                Step::Send
            }
        }
    }

    /// After [`Self::patience`] with no progress.
    pub fn on_silence(&mut self) -> Step {
        self.repeats += 1;
        match self.repeats > MOST_REPEATS {
            true => Step::TimedOut,
            false => Step::Send,
        }
    }
}
