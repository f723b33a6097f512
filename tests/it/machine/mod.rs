//! What the machine can do to a store: fork its process, move its files and step its clock.

mod clock;
mod directory;
mod file_system;
mod fork;
