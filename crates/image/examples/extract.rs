//! Prints the PTX that a device would run from a program, library, fatbin or cubin.

use std::error::Error;

use capsan_image::{Arch, Code, Image};

fn main() -> Result<(), Box<dyn Error>> {
    let [_, path, device] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: extract FILE 90".into());
    };
    for image in Image::all_in(&std::fs::read(path)?)? {
        match image.select(Arch(device.parse()?))? {
            Code::Ptx(source) => source.texts()?.iter().for_each(|text| print!("{text}")),
            Code::Missing(why) => eprintln!("no PTX: {why}"),
        }
    }
    Ok(())
}
