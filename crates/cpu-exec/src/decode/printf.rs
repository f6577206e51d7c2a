//! `printf` in kernels. As on a GPU, the host's C library formats each value.

use std::ffi::{CString, c_char};

use crate::FaultKind;
use crate::run::{Context, Location};

/// A longer field is cut short. A GPU's whole buffer is 1 MiB unless the program enlarges it.
const MAX_FIELD_BYTES: usize = 1 << 20;

enum Value {
    Int(i32),
    Long(i64),
    Double(f64),
    Text(CString),
}

/// The packed arguments, each aligned to its size.
struct Arguments {
    next: Location,
    count: u64,
}

impl Arguments {
    fn take(&mut self, cx: &mut Context, size: usize) -> Result<u64, FaultKind> {
        let at = self.next.plus(self.next.address.wrapping_neg() % size as u64);
        let mut bytes = [0; 8];
        cx.read_bytes(at, 1, &mut bytes[..size])?;
        (self.next, self.count) = (at.plus(size as u64), self.count + 1);
        Ok(u64::from_le_bytes(bytes))
    }
}

/// Reads a string up to its NUL, or up to `limit` bytes. A null pointer reads as the C library prints it.
pub fn read_string(cx: &mut Context, at: Location, limit: usize) -> Result<Vec<u8>, FaultKind> {
    if at.address == 0 {
        return Ok(b"(null)".into());
    }
    let (mut text, mut byte) = (Vec::new(), [0]);
    while text.len() < limit.min(MAX_FIELD_BYTES) {
        cx.read_bytes(at.plus(text.len() as u64), 1, &mut byte)?;
        if byte == [0] {
            break;
        }
        text.extend(byte);
    }
    Ok(text)
}

/// The text, and the number of arguments that went into it. A conversion that a GPU lacks is printed as it stands.
pub fn format(cx: &mut Context, template: &[u8], arguments: Location) -> Result<(Vec<u8>, u64), FaultKind> {
    let (mut text, mut rest, mut arguments) = (Vec::new(), template, Arguments { next: arguments, count: 0 });
    while let Some(start) = rest.iter().position(|&byte| byte == b'%') {
        text.extend(&rest[..start]);
        rest = &rest[start..];
        let Some(len) = rest[1..].iter().position(|byte| !b"#0- +.*123456789hlzjt".contains(byte)) else { break };
        let (options, conversion) = (&rest[1..=len], rest[len + 1]);
        match conversion {
            b'%' => text.push(b'%'),
            _ if b"cdiouxXpeEfFgGaAs".contains(&conversion) => {
                text.extend(field(cx, options, conversion, &mut arguments)?)
            }
            _ => text.extend(&rest[..len + 2]),
        }
        rest = &rest[len + 2..];
    }
    text.extend(rest);
    Ok((text, arguments.count))
}

fn field(cx: &mut Context, options: &[u8], conversion: u8, arguments: &mut Arguments) -> Result<Vec<u8>, FaultKind> {
    let (mut specification, mut length) = (String::from("%"), String::new());
    for &option in options {
        match option {
            b'*' => match arguments.take(cx, 4)? as i32 {
                // A negative precision counts as none.
                number if number < 0 && specification.ends_with('.') => _ = specification.pop(),
                number => specification += &number.to_string(),
            },
            b'h' | b'l' | b'z' | b'j' | b't' => length.push(option.into()),
            _ => specification.push(option.into()),
        }
    }
    let (length, value) = match conversion {
        b's' => {
            let precision = specification.split_once('.').map(|(_, digits)| digits.parse().unwrap_or(0));
            let at = Location { address: arguments.take(cx, 8)?, ..arguments.next };
            ("", Value::Text(CString::new(read_string(cx, at, precision.unwrap_or(usize::MAX))?).unwrap_or_default()))
        }
        b'p' => ("", Value::Long(arguments.take(cx, 8)? as i64)),
        b'c' => ("", Value::Int(arguments.take(cx, 4)? as i32)),
        b'd' | b'i' | b'o' | b'u' | b'x' | b'X' => match &length[..] {
            "" | "h" | "hh" => (&length[..], Value::Int(arguments.take(cx, 4)? as i32)),
            _ => ("ll", Value::Long(arguments.take(cx, 8)? as i64)),
        },
        _ => ("", Value::Double(f64::from_bits(arguments.take(cx, 8)?))),
    };
    let specification = CString::new(format!("{specification}{length}{}", char::from(conversion))).unwrap_or_default();
    let print = |buffer: &mut [u8]| {
        let (target, len, specification) = (buffer.as_mut_ptr().cast::<c_char>(), buffer.len(), specification.as_ptr());
        // SAFETY: the specification holds one conversion, with no `*`, `$` or `n`, and the value is of its type.
        let needed = unsafe {
            match &value {
                Value::Int(value) => libc::snprintf(target, len, specification, *value),
                Value::Long(value) => libc::snprintf(target, len, specification, *value),
                Value::Double(value) => libc::snprintf(target, len, specification, *value),
                Value::Text(value) => libc::snprintf(target, len, specification, value.as_ptr()),
            }
        };
        usize::try_from(needed).unwrap_or(0).min(MAX_FIELD_BYTES)
    };
    let mut buffer = vec![0; print(&mut []) + 1];
    let len = print(&mut buffer);
    buffer.truncate(len);
    Ok(buffer)
}
