"""Every threshold of `auto`. Sizes are in tokens, and ages in requests.

Those that were measured name their suite (docs/benchmarks.md), of which only the tuning half was used.
"""

# Kinds of message.

# A longer user message holds something pasted. People's own messages in LongMemEval and LoCoMo are under this.
PASTE = 150
# A reply up to this size stays whole, since its label would take a third as much.
SHORT_REPLY = 60
# A result up to this size stays whole, since its stub would take a third as much.
SHORT_RESULT = 200
# A call up to this size stays in its place, since its line would take half as much.
BULKY_CALL = 80
# A line shorter than this many bytes says nothing about where it came from.
TELLING_LINE = 20

# The outline.

# Outline and recall share this much of the history, or the least allowance if that is more.
OUTLINE_SHARE = 0.23
LEAST_ALLOWANCE = 4000
# A user who types more than this share of the prose is talking to an equal, and cannot be listed in full. The share is
# 0.12 to 0.16 in LongMemEval, and about 0.5 in LoCoMo.
TYPED_SHARE = 0.4
# Between equals nearly all of this goes to the ranking, and each hundredth more still finds something (LoCoMo).
RANKED_SHARE = 0.27
# Replies are abridged only if they are this share of the history. In agents' sessions all prose is under 0.1.
REPLY_SHARE = 0.15
RECENT_TURNS = 2
# A user message up to this size goes on with the work in hand, of which so many tokens stay (situations).
FOLLOW_UP = 24
WORK_IN_HAND = 3000
# The newest revision, code and table stay up to this size each, whatever else is in hand. So does
# the message that best fits a question.
LARGEST_VERSION = 8000
# A reply is a revision if this share of its sentences stood in an earlier reply.
REVISED = 0.4
# Standing instructions take at most this share of the allowance, where the user's words cannot all stay.
STANDING_SHARE = 0.12

# Recall.

# It gets this much, however much the outline takes (LongMemEval).
LEAST_RECALL = 1800
# About what a question recalls into a held outline, when it recalls at all.
USUAL_RECALL = 1000
# A reply this many times longer or shorter than the message before it is an answer or an acknowledgement.
UNLIKE = 2.5
# A turn is recalled while its chance of being needed, for each token, is above this. In a held prefix each recalled
# token is written to the cache and read on every later turn, so it must be worth more (LoCoMo).
WORTH = 1e-6
HELD_WORTH = 2e-5
# With a warm cache, this share of what a request saves goes on recalling as freely as with none. More finds a
# little more, and takes the bill past half of the direct one (LongMemEval).
RECALL_SHARE = 0.15
# It goes only on messages that have this share of the last turn's fit, since most questions go on from that turn.
BESIDE_LAST_TURN = 0.85
# How likely a statement is to need old history, where a question has 1.
STATEMENT_NEED = 0.02
# A long message's fit is its coverage of the question plus its match, each as a share of the best message's. These
# are the least fits that bring it back: where recall is free, where it is not, and there for a question that points
# back (LongMemEval, situations).
FIT = 1.0
HELD_FIT = 1.8
RECALLING_FIT = 1.3
# A request for a summary of some subject may recall this many times as much.
SUMMARY_FACTOR = 4
# A model's search words bring back this many messages that contain them, and as many by rank.
SEARCH_HITS = 3

# The working set (sessions).

# Results are left alone in a shorter history. Published live runs succeed with this much, and fail at a quarter of it.
AGENT_HISTORY = 32_000
# How long a bulky result stays after it came.
RESULT_AGE = 5
# How long it stays after the last mention of its file, and after the file's last edit. These are for a result of the
# typical size. One of half the size stays twice as long, since to read it again takes a whole request all the same.
FILE_AGE = 15
EDITED_FILE_AGE = 60
TYPICAL_RESULT = 2000
# What stays for the sake of its file takes at most this much. At 12,000, 3 edits in 100 lacked their text.
WORKING_SET = 16_000
# A tool that was called no more often than this is not bulk reading, and its results may not be had again.
RARE_TOOL = 2
# A later result of the same file repeats an earlier one if it has this share of its lines.
REPEATED = 0.8
# A task counts as long finished after this many requests. Its edits stay while their files are in use.
FINISHED_AGE = 10
EDIT_AGE = 120

# Economics.

# A first cut must drop this share of the request, and any cut this many tokens.
LEAST_SAVING_SHARE = 0.1
LEAST_SAVING = 2000
# A cut is paid for from savings already made, plus this share of what the conversation would have cost.
ADVANCE = 0.04
# An agent is also trusted to make as many more requests as its tasks take, up to this.
# Without that, the bill was 0.94 of the direct one; with it, 0.92.
PAYBACK = 8
# At a task's end the next task lies ahead, so a cut has to have paid only this share of its cost.
TASK_END = 0.75
# The cost rule is applied again once the conversation has grown by this much.
REVIEW_EVERY = 1000
# When the limit forces a cut of a cached conversation, this share of the room is left for the turns to come.
# With much less, cuts come so often that a budget raises an agent's bill (sessions). What the question recalls may use
# it, down to the least. That is also enough where the limit takes nothing that a cut would have kept.
HEADROOM = 0.4
LEAST_HEADROOM = 0.15
# With less room than this, the explanation and the invitation would take a fifth of it, and only ranges are marked.
ROOM_TO_EXPLAIN = 500

# Care multiplies what is kept. It rises by this much where the model cannot ask, and for each time that it has asked.
CARE_STEP = 0.5
MOST_CARE = 3.0
