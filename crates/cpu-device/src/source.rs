//! From what a program loads to the PTX that will run.

use crate::hardware::SETTINGS;
use crate::{Result, complain};
use capsan_cuda_abi::*;
use capsan_image::{Arch, Code, Image, Missing};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

/// What `cuLinkComplete` gives in place of a cubin: this line, then the linked texts with a separator after each.
const LINKED: &str = "// linked by the CPU device\n";
const SEPARATOR: char = '\x1e';

#[derive(Clone, Default)]
pub struct Source {
    pub texts: Vec<String>,
    /// Why the kernels cannot run. The texts then only declare them, so that all but a launch works as on a GPU.
    pub refusal: Option<String>,
}

fn invalid_image(error: capsan_image::Error) -> CUresult {
    complain(format_args!("cannot read device code: {error}"));
    CUresult::INVALID_IMAGE
}

impl Source {
    pub fn at(image: Ptr<c_void>) -> Result<Self> {
        // SAFETY: the caller passed this pointer as an image.
        Self::of(&unsafe { Image::at(image.required()?.raw()) }.map_err(invalid_image)?)
    }

    pub fn in_file(path: Ptr<c_char>) -> Result<Self> {
        let bytes = std::fs::read(OsStr::from_bytes(path.c_str()?.to_bytes())).map_err(|_| CUresult::FILE_NOT_FOUND)?;
        Self::of(&Image::new(&bytes))
    }

    /// The PTX that a GPU's code was compiled from, or else the PTX for any other target.
    pub fn of(image: &Image) -> Result<Self> {
        let device = Arch(SETTINGS.architecture);
        let source = match image.select(device).map_err(invalid_image)? {
            Code::Ptx(source) => Ok(source),
            Code::Missing(missing) => image.nearest_ptx(device).map_err(invalid_image)?.ok_or(missing),
        };
        let missing = match source {
            Ok(source) => return Ok(Self::unlinked(source.texts().map_err(invalid_image)?)),
            Err(missing) => missing,
        };
        if let Missing::NoCodeForDevice { .. } = missing {
            complain(format_args!("cannot load device code: {missing}"));
            return Err(CUresult::NO_BINARY_FOR_GPU);
        }
        let names = image.machine_code_kernels(device).map_err(invalid_image)?;
        let entries: String = names.iter().map(|name| format!(".visible .entry {name}()\n{{\nret;\n}}\n")).collect();
        let text = format!(".version 8.0\n.target sm_{}\n.address_size 64\n{entries}", device.0);
        Ok(Self { texts: vec![text], refusal: Some(missing.to_string()) })
    }

    /// An image that [`Source::at`] turns back into these texts.
    pub fn linked(&self) -> Vec<u8> {
        let texts: String = self.texts.iter().map(|text| format!("{text}{SEPARATOR}")).collect();
        format!("{LINKED}{texts}\0").into_bytes()
    }

    fn unlinked(texts: Vec<String>) -> Self {
        let linked = texts.first().and_then(|text| text.strip_prefix(LINKED));
        let parts = linked.map(|joined| joined.split_terminator(SEPARATOR).map(String::from).collect());
        Self { texts: parts.unwrap_or(texts), refusal: None }
    }
}
