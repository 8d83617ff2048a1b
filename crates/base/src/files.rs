//! Reading users' files and writing ours.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};

use serde_json::json;
use sha2::{Digest, Sha256};

use crate::error::{input, require};
use crate::{Error, Result};

/// The version of our file formats: results and residual-stream adapters.
pub const FORMAT: u64 = 1;

/// The largest input file that is read whole, in bytes.
pub const MAX_FILE: u64 = 256_000_000;

/// The start of the name of a file that is still being written.
pub const PARTIAL: &str = ".partial-";

/// The magic bytes of binary formats that users may give as tables, each with a description and a remedy.
const NOT_TEXT: [(&[u8], &str); 9] = [
    (b"PK\x03\x04", "a zip archive or a workbook; save it as CSV"),
    (b"\xd0\xcf\x11\xe0", "an Excel workbook; save it as CSV"),
    (b"PAR1", "a Parquet file; save it as CSV or JSON Lines"),
    (b"ARROW1", "an Arrow file; save it as CSV or JSON Lines"),
    (b"\xff\xff\xff\xff", "an Arrow stream; save it as CSV or JSON Lines"),
    (b"\x1f\x8b", "compressed with gzip; unpack it with gunzip"),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd; unpack it with unzstd"),
    (b"\xfd7zXZ", "compressed with xz; unpack it with unxz"),
    (b"BZh91AY", "compressed with bzip2; unpack it with bunzip2"),
];

/// An environment variable that is set and not blank.
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// The user's cache folder: `$XDG_CACHE_HOME`, or else `~/.cache`.
pub fn user_cache() -> PathBuf {
    variable("XDG_CACHE_HOME").map_or_else(|| std::env::home_dir().unwrap_or_default().join(".cache"), PathBuf::from)
}

/// chainprobe's cache folder, for data that can be computed again.
pub fn own_cache() -> PathBuf {
    variable("CHAINPROBE_CACHE").map_or_else(|| user_cache().join("chainprobe"), PathBuf::from)
}

pub fn check_format(format: u64) -> Result<()> {
    require!(format <= FORMAT, "it has format {format}, and this chainprobe reads up to {FORMAT}; upgrade chainprobe");
    Ok(())
}

pub fn read(path: &Path) -> Result<Vec<u8>> {
    let file = std::fs::File::open(path).map_err(|e| Error::in_file(path, e))?;
    let size = file.metadata().map_or(0, |file| file.len());
    let mut bytes = Vec::new();
    if size <= MAX_FILE {
        file.take(MAX_FILE + 1).read_to_end(&mut bytes).map_err(|e| Error::in_file(path, e))?;
    }
    require!(size.max(bytes.len() as u64) <= MAX_FILE, "{} is larger than the limit of 256 MB", path.display());
    Ok(bytes)
}

/// Reads a text file in UTF-8, UTF-16 or Windows-1252, and converts its line ends to `\n`.
pub fn read_text(path: &Path) -> Result<String> {
    decode(&read(path)?).map_err(|e| e.at_file(path))
}

fn check_is_text(bytes: &[u8]) -> Result<()> {
    NOT_TEXT.iter().find(|(start, _)| bytes.starts_with(start)).map_or(Ok(()), |(_, kind)| Err(input!("it is {kind}")))
}

fn decode(bytes: &[u8]) -> Result<String> {
    check_is_text(bytes)?;
    let zeros = |first: usize| bytes.iter().skip(first).step_by(2).filter(|&&byte| byte == 0).count();
    let (encoding, mark) = encoding_rs::Encoding::for_bom(bytes).unwrap_or_else(|| {
        let holds_utf8 = || bytes.utf8_chunks().any(|chunk| !chunk.valid().is_ascii());
        let guess = match (zeros(0), zeros(1)) {
            (_, odd) if odd > bytes.len() / 4 => encoding_rs::UTF_16LE,
            (even, _) if even > bytes.len() / 4 => encoding_rs::UTF_16BE,
            // A file that is partly UTF-8 is damaged, and would be misread as Windows-1252.
            _ if std::str::from_utf8(bytes).is_ok() || holds_utf8() => encoding_rs::UTF_8,
            _ => encoding_rs::WINDOWS_1252,
        };
        (guess, 0)
    });
    let (text, damaged) = encoding.decode_without_bom_handling(&bytes[mark..]);
    let unify = |text: String, end: &str| if text.contains(end) { text.replace(end, "\n") } else { text };
    let text = ["\r\r\n", "\r\n", "\r"].into_iter().fold(text.into_owned(), unify);
    let flaw = text.find(|c| c == '\0' || (damaged && c == char::REPLACEMENT_CHARACTER));
    let line = flaw.map_or(0, |at| 1 + text[..at].matches('\n').count());
    require!(flaw.is_none(), "line {line} is not {} text; save the file as UTF-8", encoding.name());
    Ok(text)
}

/// Writes a file atomically: to a temporary file in the same folder, which is then renamed.
pub fn write_whole(path: &Path, bytes: &[u8]) -> std::io::Result<()> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    std::fs::create_dir_all(folder)?;
    let mut file = tempfile::Builder::new().prefix(PARTIAL).make_in(folder, |path| std::fs::File::create_new(path))?;
    file.as_file_mut().write_all(bytes)?;
    file.as_file().sync_all()?;
    file.persist(path).map(drop).map_err(|e| e.error)
}

/// A SHA-256 digest in hexadecimal.
pub fn digest(bytes: impl AsRef<[u8]>) -> String {
    hex(&Sha256::digest(bytes))
}

/// The [`digest`] of a file of any size.
pub fn digest_of_file(path: &Path) -> std::io::Result<String> {
    Ok(hex(&hash_of(std::fs::File::open(path)?)?.finalize()))
}

pub(crate) fn hash_of(mut bytes: impl Read) -> std::io::Result<Sha256> {
    let (mut hasher, mut buffer) = (Sha256::new(), vec![0; 1 << 16]);
    while let count @ 1.. = bytes.read(&mut buffer)? {
        hasher.update(&buffer[..count]);
    }
    Ok(hasher)
}

/// Opens a text file of any size, in UTF-8 or with a byte order mark. Bytes that are not UTF-8 are passed on as they are.
/// The reader's first buffer has the first 64 KB, so a caller can look at the header before reading it.
pub fn open_text(path: &Path) -> Result<impl BufRead + use<>> {
    let unreadable = |cause| Error::in_file(path, cause);
    let mut file = BufReader::new(std::fs::File::open(path).map_err(unreadable)?);
    check_is_text(file.fill_buf().map_err(unreadable)?).map_err(|e| e.at_file(path))?;
    let mut text = encoding_rs_io::DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(file);
    let mut start = Vec::new();
    (&mut text).take(1 << 16).read_to_end(&mut start).map_err(unreadable)?;
    Ok(std::io::Cursor::new(start).chain(BufReader::new(text)))
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Serializes f32 tensors as a safetensors file. The safetensors crate's writer orders metadata at random, but equal
/// runs should give equal bytes. Tensors that are passed by value are freed as they are written.
pub fn safetensors(
    tensors: Vec<(impl AsRef<str>, Vec<usize>, impl AsRef<[f32]>)>,
    metadata: &BTreeMap<String, String>,
) -> Vec<u8> {
    let mut bytes = safetensors_header(tensors.iter().map(|(name, shape, _)| (name.as_ref(), &shape[..])), metadata);
    bytes.reserve_exact(tensors.iter().map(|(_, _, numbers)| 4 * numbers.as_ref().len()).sum());
    for (_, _, numbers) in tensors {
        bytes.extend(numbers.as_ref().iter().flat_map(|x| x.to_le_bytes()));
    }
    bytes
}

/// All that comes before the numbers in a safetensors file of f32 tensors with these names and shapes, in this order.
pub fn safetensors_header<'a>(
    tensors: impl Iterator<Item = (&'a str, &'a [usize])>,
    metadata: &BTreeMap<String, String>,
) -> Vec<u8> {
    let mut header = json!({ "__metadata__": metadata });
    let mut end = 0;
    for (name, shape) in tensors {
        let start = end;
        end += 4 * shape.iter().product::<usize>();
        header[name] = json!({ "dtype": "F32", "shape": shape, "data_offsets": [start, end] });
    }
    let mut header = header.to_string().into_bytes();
    header.resize(header.len().next_multiple_of(8), b' ');
    (header.len() as u64).to_le_bytes().into_iter().chain(header).collect()
}
