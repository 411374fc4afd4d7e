from anyattn._mods.dropout import Dropout, draw_seed


def dropped(seed, rows, keys, probability):
    return ~Dropout(probability).torch_kept(seed, rows, keys)
