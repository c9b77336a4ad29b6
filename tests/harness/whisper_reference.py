"""transformers' Whisper, as its documentation has it called."""

from transformers import WhisperForConditionalGeneration, WhisperProcessor

from tests.speech import RATE, as_floats


class Reference:
    def __init__(self, model):
        self.processor = WhisperProcessor.from_pretrained(model)
        self.model = WhisperForConditionalGeneration.from_pretrained(model, dtype="float32")

    def texts(self, recordings, **options):
        rows = self._generate(recordings, **options)
        return [self._text_of(row).strip() for row in rows]

    def segments(self, samples, **options):
        """Each one's start, end and text."""
        result = self._generate([samples], return_timestamps=True, return_segments=True, **options)
        return [
            (round(float(s["start"]), 2), round(float(s["end"]), 2), self._text_of(s["tokens"]))
            for s in result["segments"][0]
        ]

    def _generate(self, recordings, task="transcribe", prompt=None, **options):
        is_long = max(map(len, recordings)) > 30 * RATE
        inputs = self.processor(
            [as_floats(samples) for samples in recordings],
            sampling_rate=RATE,
            return_tensors="pt",
            return_attention_mask=True,
            **({"truncation": False, "padding": "longest"} if is_long else {}),
        )
        if prompt:
            options["prompt_ids"] = self.processor.get_prompt_ids(prompt, return_tensors="pt")
        options.setdefault("return_timestamps", is_long)
        return self.model.generate(**inputs, task=task, **options)

    def _text_of(self, token_ids):
        return self.processor.decode(token_ids, skip_special_tokens=True)
