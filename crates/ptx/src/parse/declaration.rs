//! Variables, parameters and initialisers.

use super::constant::Constant;
use super::{Result, Scanner};
use crate::{Initial, Linkage, MAX_NAMES, MAX_NESTING, Space, Type, Variable};

/// How much of an item to read.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Detail {
    /// Names and extents only.
    Skim,
    /// Everything.
    Full,
}

impl<'a> Scanner<'a> {
    pub fn linkage(&mut self) -> Linkage {
        let linkage = match self.peek_directive() {
            "visible" => Linkage::Visible,
            "extern" => Linkage::Extern,
            "weak" => Linkage::Weak,
            "common" => Linkage::Common,
            _ => return Linkage::Internal,
        };
        self.directive();
        linkage
    }

    /// The directives before a declared name, as a nameless variable. `.reg` gives [`Space::Generic`].
    pub fn specifiers(&mut self, linkage: Linkage) -> Result<Variable<'a>> {
        let (mut space, mut ty, mut align, mut attribute, mut pointer) = (None, None, None, None, None);
        let mut vector_len = 1;
        while self.peek() == b'.' {
            let start = self.at;
            match self.directive() {
                "align" => align = Some(self.count()?),
                "v2" => vector_len = 2,
                "v4" => vector_len = 4,
                "v8" => vector_len = 8,
                "reg" => space = Some(Space::Generic),
                "attribute" => attribute = Some(self.skim(b'(', b')')?.trim_ascii()),
                "ptr" => {
                    if Space::from_name(self.peek_directive()).is_some() {
                        self.directive();
                    }
                    if self.eat_directive("align") {
                        self.count()?;
                    }
                    pointer = Some(self.since(start));
                }
                word => match (Type::from_name(word), Space::from_name(word)) {
                    (Some(named), _) => ty = Some(named),
                    (_, Some(named)) => space = Some(named),
                    _ => return Err(self.error_in(self.since(start), format!("unknown directive `.{word:.60}`"))),
                },
            }
        }
        let space = space.ok_or_else(|| self.expected("a declaration"))?;
        let ty = ty.ok_or_else(|| self.expected("a type"))?;
        let dimensions = Vec::new();
        Ok(Variable {
            linkage,
            space,
            name: "",
            ty,
            vector_len,
            align,
            dimensions,
            attribute,
            pointer,
            initializer: None,
        })
    }

    /// A list of parameters or results, if one comes next.
    pub fn parameters(&mut self, detail: Detail) -> Result<Vec<Variable<'a>>> {
        let mut list = Vec::new();
        if self.peek() == b'(' && detail == Detail::Skim {
            self.skim(b'(', b')')?;
        } else if self.eat(b'(') {
            while !self.eat(b')') {
                if !list.is_empty() {
                    self.expect(b',')?;
                }
                let specifiers = self.specifiers(Linkage::Internal)?;
                list.push(self.declarator(specifiers)?);
            }
        }
        Ok(list)
    }

    /// The names that share `specifiers`, up to the semicolon.
    pub fn variables(&mut self, specifiers: &Variable<'a>, detail: Detail) -> Result<Vec<Variable<'a>>> {
        let mut list = Vec::with_capacity(1);
        while list.len() < MAX_NAMES {
            let mut variable = self.declarator(specifiers.clone())?;
            if self.eat(b'=') {
                match detail {
                    Detail::Full => self.initializer(&mut variable)?,
                    Detail::Skim if self.peek() == b'{' => _ = self.skim(b'{', b'}')?,
                    Detail::Skim => _ = self.initial()?,
                }
            }
            list.push(variable);
            if !self.eat(b',') {
                return self.expect(b';').map(|()| list);
            }
        }
        Err(self.error(format!("one declaration has more names than the limit of {MAX_NAMES}")))
    }

    fn declarator(&mut self, mut variable: Variable<'a>) -> Result<Variable<'a>> {
        variable.name = self.name("a name")?;
        while self.eat(b'[') {
            if variable.dimensions.len() == MAX_NESTING {
                return Err(self.too_deep());
            }
            let length = if self.peek() == b']' { 0 } else { self.integer()? };
            if length < 0 || (length == 0 && !variable.dimensions.is_empty()) {
                return Err(self.expected("a positive length"));
            }
            variable.dimensions.push(length.cast_unsigned());
            self.expect(b']')?;
        }
        Ok(variable)
    }

    fn initializer(&mut self, variable: &mut Variable<'a>) -> Result<()> {
        let mut values = Vec::new();
        let count = self.row(&variable.shape(), &mut values)?;
        if let Some(unknown @ 0) = variable.dimensions.first_mut() {
            *unknown = count;
        }
        variable.initializer = Some(values);
        Ok(())
    }

    /// Reads one level of braces, and gives how many entries it has. Like `ptxas`, it does not pad a short row.
    fn row(&mut self, shape: &[u64], values: &mut Vec<Initial<'a>>) -> Result<u64> {
        let Some((&length, inner)) = shape.split_first() else {
            values.push(self.initial()?);
            return Ok(1);
        };
        let mut count = 0;
        self.expect(b'{')?;
        while !self.eat(b'}') {
            if count > 0 {
                self.expect(b',')?;
            }
            if count == length && length != 0 {
                return Err(self.error("the initialiser is longer than its array".into()));
            }
            self.row(inner, values)?;
            count += 1;
        }
        Ok(count)
    }

    fn initial(&mut self) -> Result<Initial<'a>> {
        if self.at_name() && self.peek_name() != "WARP_SZ" {
            let first = self.name("a name")?;
            let generic = first == "generic" && self.eat(b'(');
            let name = if generic { self.name("a variable")? } else { first };
            if generic {
                self.expect(b')')?;
            }
            return Ok(Initial::Address { name, offset: self.offset()?, generic, byte: None });
        }
        let value = self.constant()?;
        if self.eat(b'(') {
            return self.masked(value);
        }
        Ok(match value {
            Constant::Single(bits) => Initial::F32(bits),
            Constant::Double(value) => Initial::F64(value.to_bits()),
            integer => Initial::Int(self.as_integer(integer)?),
        })
    }

    /// The inside of `0xFF00(...)`.
    fn masked(&mut self, mask: Constant) -> Result<Initial<'a>> {
        let byte = (0..8_u8).find(|byte| mask.integer() == Some(0xff << (8 * byte)));
        let byte = byte.ok_or_else(|| self.error("a mask must select one whole byte".into()))?;
        let value = match self.nested(Self::initial)? {
            Initial::Address { name, offset, generic, .. } => {
                Initial::Address { name, offset, generic, byte: Some(byte) }
            }
            Initial::Int(value) => Initial::Int((value >> (8 * byte)) & 0xff),
            _ => return Err(self.error("a mask applies only to an address or an integer".into())),
        };
        self.expect(b')').map(|()| value)
    }
}

impl Variable<'_> {
    /// The length at each level of an initialiser's braces.
    pub(crate) fn shape(&self) -> Vec<u64> {
        let lanes = (self.vector_len > 1).then_some(u64::from(self.vector_len));
        self.dimensions.iter().copied().chain(lanes).collect()
    }
}
