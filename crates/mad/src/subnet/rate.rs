//! The width and speed of a link. They are only reported: data moves as fast as memory does.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The speed of one lane.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, strum::EnumString,
)]
#[strum(serialize_all = "UPPERCASE", ascii_case_insensitive)]
enum Speed {
    Sdr,
    Ddr,
    Qdr,
    Fdr10,
    Fdr,
    Edr,
    Hdr,
    Ndr,
    Xdr,
}

/// The link widths, in the order of their bits in PortInfo.
const WIDTHS: [u8; 5] = [1, 4, 8, 12, 2];

/// A link's lanes, and their speed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rate {
    lanes: u8,
    speed: Speed,
}

impl Default for Rate {
    fn default() -> Self {
        Self { lanes: 4, speed: Speed::Edr }
    }
}

/// As `ibnetdiscover` has it: `4xEDR`.
impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}", self.lanes, self.speed)
    }
}

impl Rate {
    /// Parses a word such as `4xEDR`. An unknown width or speed becomes the default one.
    pub(super) fn parse(word: &str) -> Option<Self> {
        let ((lanes, speed), default) = (word.split_once(['x', 'X'])?, Self::default());
        let lanes = lanes.parse().ok().filter(|&lanes| lanes > 0)?;
        Some(Self {
            lanes: if WIDTHS.contains(&lanes) { lanes } else { default.lanes },
            speed: speed.parse().unwrap_or(default.speed),
        })
    }

    /// The best rate within PortInfo's masks of widths, speeds and extended speeds, if there is
    /// one. Without a mask, the default applies.
    pub(super) fn best_of(
        widths: Option<u8>,
        speeds: Option<u8>,
        extended: Option<u8>,
    ) -> Option<Self> {
        use Speed::*;
        fn best<T: Copy>(mask: u8, by_bit: &[T]) -> impl Iterator<Item = T> {
            (0..by_bit.len()).filter(move |bit| mask >> bit & 1 != 0).map(|bit| by_bit[bit])
        }
        let default = Self::default();
        let lanes = widths.map_or(Some(default.lanes), |mask| best(mask, &WIDTHS).max())?;
        let speed = match (speeds, extended) {
            (None, None) => default.speed,
            _ => best(speeds.unwrap_or(u8::MAX), &[Sdr, Ddr, Qdr])
                .chain(best(extended.unwrap_or(0), &[Fdr, Edr, Hdr, Ndr]))
                .last()?,
        };
        Some(Self { lanes, speed })
    }

    /// The width's bit, in PortInfo and in the verbs alike.
    pub fn width_code(self) -> u8 {
        1 << WIDTHS.iter().position(|&lanes| lanes == self.lanes).unwrap_or(0)
    }

    /// The speed's bit in the verbs, whose byte ends at NDR.
    pub fn speed_code(self) -> u8 {
        1 << (self.speed as u8).min(Speed::Ndr as u8)
    }

    /// The speed's bit in PortInfo, and its bit among the extended ones there, or 0.
    pub(super) fn port_info_codes(self) -> (u8, u8) {
        (self.speed_code().min(4), self.speed_code() >> Speed::Fdr as u8)
    }

    pub(super) fn is_fdr10(self) -> bool {
        self.speed == Speed::Fdr10
    }

    /// The rate in Gb/s.
    pub fn gigabits(self) -> f32 {
        [2.5, 5., 10., 10., 14., 25., 50., 100., 200.][self.speed as usize] * f32::from(self.lanes)
    }

    /// As sysfs has it: `100 Gb/sec (4X EDR)`.
    pub fn to_sysfs_string(self) -> String {
        format!("{} Gb/sec ({}X {})", self.gigabits(), self.lanes, self.speed)
    }
}
