"""Learn a part-of-speech tagger from a few sentences, then from partly labelled ones.

The sentences were written for this example, and their tags are model-labelled.
"""

import bayes_hmm as bh

CORPUS = """\
the/DET dog/NOUN runs/VERB
a/DET cat/NOUN watches/VERB the/DET old/ADJ dog/NOUN
the/DET old/ADJ man/NOUN likes/VERB long/ADJ walks/NOUN
a/DET man/NOUN walks/VERB the/DET small/ADJ dog/NOUN
small/ADJ watches/NOUN break/VERB
the/DET long/ADJ runs/NOUN tire/VERB a/DET cat/NOUN"""

pairs = [[token.split("/") for token in line.split()] for line in CORPUS.splitlines()]
words = [[word for word, _ in sentence] for sentence in pairs]
tags = [[tag for _, tag in sentence] for sentence in pairs]

# A spare symbol stands for every word that training never saw.
vocabulary = [*sorted({word for sentence in words for word in sentence}), "<unknown>"]
tagger = bh.supervised(words, tags, bh.Categorical(symbols=vocabulary), pseudocount=0.1)

for text in ["the man watches the long walks", "a small robot walks the cat"]:
    sentence = [word if word in vocabulary else "<unknown>" for word in text.split()]
    path, _ = tagger.viterbi(sentence)
    print(" ".join(f"{word}/{tag}" for word, tag in zip(text.split(), path, strict=True)))

# One more sentence, of which only the first tag is known, teaches it a little more.
words.append(["a", "<unknown>", "likes", "the", "cat"])
tags.append(["DET", None, None, None, None])
result = bh.baum_welch(words, start=tagger, known_states=tags)
print("Filled in:", " ".join(result.hmm.viterbi(words[-1], known_states=tags[-1])[0]))
