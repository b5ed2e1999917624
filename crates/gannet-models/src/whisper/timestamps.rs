//! The tokens that tell the time. A segment's text stands between two, and the next segment opens with another.

use std::ops::Range;

/// Frames of features in one step of the timestamps.
const FRAMES_PER_STEP: usize = 2;

#[derive(Debug, Clone, Copy)]
pub(super) struct Timestamps {
    /// The token for no time at all. The later ones follow it, and the one that asks for no timestamps precedes it.
    pub first: u32,
    /// The token that ends a text. All words come before it.
    pub end: u32,
    /// The latest step at which a text may begin.
    pub latest_start: Option<usize>,
}

/// A part of what was written, and the frames of the window that it is for.
#[derive(Debug, PartialEq)]
pub(super) struct Span {
    pub tokens: Range<usize>,
    pub frames: Range<usize>,
}

impl Timestamps {
    fn step_of(&self, token: u32) -> Option<usize> {
        token.checked_sub(self.first).map(|step| step as usize)
    }

    /// Rules out the tokens that cannot follow those `written`.
    pub fn restrict(&self, logits: &mut [f32], written: &[u32]) {
        let first = self.first as usize;
        let all = logits.len();
        let ban = |logits: &mut [f32], tokens: Range<usize>| {
            logits[tokens.start.min(all)..tokens.end.min(all)].fill(f32::NEG_INFINITY)
        };
        ban(logits, first - 1..first);
        let is_time = |token: &u32| *token >= self.first;
        let has_closed = matches!(written, [.., word, time] if !is_time(word) && is_time(time));
        match written.last() {
            None => {
                ban(logits, 0..first);
                ban(logits, self.latest_start.map_or(all, |step| first.saturating_add(step).saturating_add(1))..all);
            }
            Some(_) if has_closed => ban(logits, 0..self.end as usize),
            Some(last) if is_time(last) => ban(logits, first..all),
            Some(_) => {}
        }
        // Time does not run backwards, and stands still only between two segments.
        if let Some(&latest) = written.iter().rfind(|token| is_time(token)) {
            ban(logits, first..latest as usize + usize::from(!has_closed));
        }
        // If some time is likelier than any one word, it is a time.
        let (words, times) = logits.split_at(first.min(all));
        let best_word = words.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        if times.iter().map(|logit| (logit - best_word).exp()).sum::<f32>() > 1.0 {
            ban(logits, 0..first);
        }
    }

    /// The finished segments of what was `written` for a window of `frames`, and where the next window starts. One that
    /// the window has cut off is transcribed again there.
    pub fn segments(&self, written: &[u32], frames: usize) -> (Vec<Span>, usize) {
        let frame_at = |index: usize| self.step_of(written[index]).map(|step| step * FRAMES_PER_STEP);
        let joints = (1..written.len()).filter(|&index| frame_at(index - 1).is_some() && frame_at(index).is_some());
        let mut ends: Vec<_> = joints.collect();
        if ends.is_empty() {
            let last = (0..written.len()).rev().find_map(frame_at).filter(|&frame| frame > 0);
            return (vec![Span { tokens: 0..written.len(), frames: 0..last.unwrap_or(frames) }], frames);
        }
        let is_finished = frame_at(written.len() - 2).is_none() && frame_at(written.len() - 1).is_some();
        if is_finished {
            ends.push(written.len());
        }
        let starts = std::iter::once(0).chain(ends.iter().copied());
        let span = |(start, &end): (usize, &usize)| Span {
            tokens: start..end,
            frames: frame_at(start).unwrap_or(0)..frame_at(end - 1).unwrap_or(frames),
        };
        let spans: Vec<_> = starts.zip(&ends).map(span).collect();
        let reached = spans.last().map(|span| span.frames.end).filter(|&frame| !is_finished && frame > 0);
        (spans, reached.unwrap_or(frames))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Tokens 0 and 1 are words, 2 ends, 3 asks for no timestamps, and 4 to 9 are times.
    const RULES: Timestamps = Timestamps { first: 4, end: 2, latest_start: Some(1) };

    #[test]
    fn times_come_in_pairs_and_never_run_backwards() {
        let allowed = |written: &[u32], word: f32| {
            let mut logits = [word, word, word, word, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0];
            RULES.restrict(&mut logits, written);
            (0..10).filter(|&token| logits[token].is_finite()).collect::<Vec<_>>()
        };
        assert_eq!(allowed(&[], 9.0), [4, 5]);
        assert_eq!(allowed(&[5], 9.0), [0, 1, 2]);
        assert_eq!(allowed(&[5, 0], 9.0), [0, 1, 2, 6, 7, 8, 9]);
        assert_eq!(allowed(&[5, 0], 1.0), [6, 7, 8, 9]);
        assert_eq!(allowed(&[5, 0, 8], 9.0), [2, 8, 9]);
        assert_eq!(allowed(&[5, 0, 8, 8], 9.0), [0, 1, 2]);
    }

    #[test]
    fn a_segment_that_is_cut_off_is_transcribed_again() {
        let span = |tokens, frames| Span { tokens, frames };
        assert_eq!(RULES.segments(&[4, 0, 6, 7, 1], 12), (vec![span(0..3, 0..4)], 4));
        assert_eq!(RULES.segments(&[4, 0, 6, 7, 1, 9], 12), (vec![span(0..3, 0..4), span(3..6, 6..10)], 12));
        assert_eq!(RULES.segments(&[4, 0, 1], 12), (vec![span(0..3, 0..12)], 12));
        assert_eq!(RULES.segments(&[], 12).1, 12);
        assert_eq!(RULES.segments(&[4, 4], 12).1, 12);
    }
}
