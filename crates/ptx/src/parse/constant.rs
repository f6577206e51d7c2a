//! Literals and constant expressions, folded by the rules of ISA section 4.5.

use super::{Result, Scanner};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Constant {
    Signed(i64),
    Unsigned(u64),
    /// A `0f` literal keeps its exact bits.
    Single(u32),
    Double(f64),
}

use Constant::{Double, Signed, Single, Unsigned};

/// Binary operators and how tightly they bind. Each comes before any that is its prefix.
const OPERATORS: [(&str, u8); 18] = [
    ("||", 1),
    ("&&", 2),
    ("==", 6),
    ("!=", 6),
    ("<=", 7),
    (">=", 7),
    ("<<", 8),
    (">>", 8),
    ("|", 3),
    ("^", 4),
    ("&", 5),
    ("<", 7),
    (">", 7),
    ("+", 9),
    ("-", 9),
    ("*", 10),
    ("/", 10),
    ("%", 10),
];

impl Constant {
    pub fn integer(self) -> Option<i64> {
        match self {
            Signed(value) => Some(value),
            Unsigned(value) => Some(value.cast_signed()),
            Single(_) | Double(_) => None,
        }
    }

    fn float(self) -> f64 {
        match self {
            Signed(value) => value as f64,
            Unsigned(value) => value as f64,
            Single(bits) => f32::from_bits(bits).into(),
            Double(value) => value,
        }
    }

    fn from_literal(text: &str) -> Option<Self> {
        let digits = text.strip_suffix('U').unwrap_or(text);
        let (radix, body) = match digits.as_bytes() {
            [b'0', b'f' | b'F', ..] => return u32::from_str_radix(&digits[2..], 16).ok().map(Single),
            [b'0', b'd' | b'D', ..] => {
                return u64::from_str_radix(&digits[2..], 16).ok().map(f64::from_bits).map(Double);
            }
            [b'0', b'x' | b'X', ..] => (16, &digits[2..]),
            [b'0', b'b' | b'B', ..] => (2, &digits[2..]),
            bytes if !bytes.iter().all(u8::is_ascii_digit) => return text.parse().ok().map(Double),
            [b'0', _, ..] => (8, digits),
            _ => (10, digits),
        };
        let value = u64::from_str_radix(body, radix).ok()?;
        Some(match i64::try_from(value) {
            Ok(value) if digits.len() == text.len() => Signed(value),
            _ => Unsigned(value),
        })
    }

    fn apply(self, operator: &str, other: Self) -> Option<Self> {
        let (Some(a), Some(b)) = (self.integer(), other.integer()) else {
            let (a, b) = (self.float(), other.float());
            return match operator {
                "+" => Some(Double(a + b)),
                "-" => Some(Double(a - b)),
                "*" => Some(Double(a * b)),
                "/" => Some(Double(a / b)),
                _ => compare(a, operator, b),
            };
        };
        let (ua, ub) = (a.cast_unsigned(), b.cast_unsigned());
        let unsigned = matches!(self, Unsigned(_)) || matches!(other, Unsigned(_));
        let typed = |value: i64| if unsigned { Unsigned(value.cast_unsigned()) } else { Signed(value) };
        Some(match (operator, self) {
            ("+", _) => typed(a.wrapping_add(b)),
            ("-", _) => typed(a.wrapping_sub(b)),
            ("*", _) => typed(a.wrapping_mul(b)),
            ("/", _) if unsigned => Unsigned(ua.checked_div(ub)?),
            ("/", _) => Signed(a.checked_div(b)?),
            ("%", _) => Signed(ua.checked_rem(ub)?.cast_signed()),
            ("<<", Unsigned(_)) => Unsigned(ua.wrapping_shl(b as u32)),
            (">>", Unsigned(_)) => Unsigned(ua.wrapping_shr(b as u32)),
            ("<<", _) => Signed(a.wrapping_shl(b as u32)),
            (">>", _) => Signed(a.wrapping_shr(b as u32)),
            ("&", _) => Unsigned(ua & ub),
            ("|", _) => Unsigned(ua | ub),
            ("^", _) => Unsigned(ua ^ ub),
            ("&&", _) => Signed((a != 0 && b != 0).into()),
            ("||", _) => Signed((a != 0 || b != 0).into()),
            _ if unsigned => compare(ua, operator, ub)?,
            _ => compare(a, operator, b)?,
        })
    }
}

fn compare<T: PartialOrd>(a: T, operator: &str, b: T) -> Option<Constant> {
    let holds = match operator {
        "==" => a == b,
        "!=" => a != b,
        "<" => a < b,
        "<=" => a <= b,
        ">" => a > b,
        ">=" => a >= b,
        _ => return None,
    };
    Some(Signed(holds.into()))
}

impl Scanner<'_> {
    pub fn constant(&mut self) -> Result<Constant> {
        let condition = self.binary(0)?;
        if !self.eat(b'?') {
            return Ok(condition);
        }
        let then = self.nested(Self::constant)?;
        self.expect(b':')?;
        let otherwise = self.nested(Self::constant)?;
        Ok(if self.as_integer(condition)? != 0 { then } else { otherwise })
    }

    pub fn integer(&mut self) -> Result<i64> {
        let value = self.constant()?;
        self.as_integer(value)
    }

    /// The signed expression that may follow a name.
    pub fn offset(&mut self) -> Result<i64> {
        if matches!(self.peek(), b'+' | b'-') { self.integer() } else { Ok(0) }
    }

    /// A plain literal, as directives take.
    pub fn count(&mut self) -> Result<u32> {
        if !self.peek().is_ascii_digit() {
            return Err(self.expected("a number"));
        }
        let text = self.number();
        let value = Constant::from_literal(text).and_then(Constant::integer).and_then(|value| value.try_into().ok());
        value.ok_or_else(|| self.error_in(text, format!("`{text:.60}` is not a 32-bit whole number")))
    }

    pub fn as_integer(&self, value: Constant) -> Result<i64> {
        value.integer().ok_or_else(|| self.error("expected an integer, found a floating-point number".into()))
    }

    fn binary(&mut self, tighter_than: u8) -> Result<Constant> {
        let mut left = self.unary()?;
        while !matches!(self.peek(), b',' | b';' | b']' | b'}') {
            let next = OPERATORS.iter().find(|(operator, _)| self.rest().starts_with(operator));
            let Some(&(operator, binding)) = next.filter(|(_, binding)| *binding > tighter_than) else { break };
            let token = self.take(operator.len());
            let right = self.nested(|scanner| scanner.binary(binding))?;
            let undefined = || self.error_in(token, format!("`{operator}` is not defined for these constants"));
            left = left.apply(operator, right).ok_or_else(undefined)?;
        }
        Ok(left)
    }

    fn unary(&mut self) -> Result<Constant> {
        match self.peek() {
            b'0'..=b'9' | b'.' => {
                let text = self.number();
                Constant::from_literal(text).ok_or_else(|| self.error_in(text, format!("`{text:.60}` is not a number")))
            }
            sign @ (b'+' | b'-' | b'!' | b'~') => {
                self.take(1);
                Ok(match (sign, self.nested(Self::unary)?) {
                    (b'+', value) => value,
                    (b'-', Signed(value)) => Signed(value.wrapping_neg()),
                    (b'-', Unsigned(value)) => Unsigned(value.wrapping_neg()),
                    (b'-', Single(bits)) => Single(bits ^ (1 << 31)),
                    (b'-', Double(value)) => Double(-value),
                    (b'!', value) => Signed((self.as_integer(value)? == 0).into()),
                    (_, value) => Unsigned(!self.as_integer(value)?.cast_unsigned()),
                })
            }
            b'(' => {
                self.take(1);
                self.nested(Self::parenthesised)
            }
            _ if self.peek_name() == "WARP_SZ" => self.name("").map(|_| Signed(32)),
            _ => Err(self.expected("an operand")),
        }
    }

    fn parenthesised(&mut self) -> Result<Constant> {
        if !matches!(self.peek_directive(), "s64" | "u64") {
            let value = self.constant()?;
            return self.expect(b')').map(|()| value);
        }
        let signed = self.directive() == "s64";
        self.expect(b')')?;
        let value = self.unary()?;
        let value = self.as_integer(value)?;
        Ok(if signed { Signed(value) } else { Unsigned(value.cast_unsigned()) })
    }
}
