# The conversation of `winnow demo`. Reports on the sales, made from a fixed seed, follow each exchange.
system: You help Ines run her small bakery. Be brief and practical.
question: A customer is asking about the seed loaf. Which allergen did the mill warn us about?
# The question can be answered only from the message that says this.
answer: their rye flour may contain traces of lupin
# This one shares no word with the report that it needs, so the model has to ask for that.
second_question: How many did I throw away on my very first day?
products: [sourdough, seed loaf, baguette, croissant, cinnamon bun, focaccia, almond tart, cheese scone]
exchanges:
  - - I have the keys! The shop on Harbour Street opens on Monday. Can you go through the till for me every evening?
    - Congratulations. Ask me each evening, and I will tell you what to bake more of and what to cut back.
  - - The deck oven is hotter at the back, and the last row burns every time.
    - Turn the trays after twelve minutes, and put the largest loaves at the back. An engineer can check the elements.
  - - Kettle Mill rang to warn me that their rye flour may contain traces of lupin. It goes into the seed loaf.
    - That has to be declared. Add it to the shelf label today, and tell whoever works the counter.
  - - My nephew Tomas wants Saturday work. He is seventeen and has never used a till.
    - Start him on bagging and washing up, with the till in the quiet hour after lunch. Keep him off the slicer.
  - - The café by the station wants thirty croissants a day, delivered before seven. What should I charge?
    - Two thirds of the shop price covers your costs if they pay weekly. Ask for a day's notice of any change.
  - - Butter has gone up by a fifth. I do not want to raise prices in my second month.
    - Only the pastries feel it. Bake fewer of those that are left over, and look at the prices again in spring.
  - - The starter smells of nail varnish and the dough is slow to rise.
    - It is hungry. Feed it twice a day for three days, and keep it away from the oven wall.
  - - A woman asked for a wedding cake for ninety guests in June. I have never made one that size.
    - Offer three tiers that you can practise one at a time, and take a third of the price as a deposit.
  - - The landlord says the awning is my responsibility, and it tore in last night's storm.
    - Read the repairs clause of the lease before you pay, and photograph the damage for the insurer.
  - - I am throwing away too much on Tuesdays. Is there anything better to do with it?
    - Yesterday's bread makes croutons and bread pudding, and a food bank may collect the rest at closing time.
  - - The farmers' market has offered me a stall on the first Sunday of each month.
    - Try it twice before you commit. Take the things that travel well, a card reader and plenty of change.
  - - The mixer has started to knock at its second speed.
    - Stop using that speed. It is often a worn belt, which is cheap now and dear once it takes the gearbox with it.
  - - The accountant wants my receipts by the end of the quarter, and they are in a shoebox.
    - Sort them by month, photograph them, and from now on do it every Friday while the oven cools.
  - - The local paper is sending a photographer on Thursday. What should be in the window?
    - Whatever is tallest and most golden. Ask them to come at eight, while the shelves are still full.
  - - I have not had a day off since we opened, and I fell asleep on the proofing cabinet.
    - Close on your quietest day. The takings you lose are small, and a tired baker makes costly mistakes.
