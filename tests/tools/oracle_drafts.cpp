// Prints llama.cpp's first draft for each line of token ids on stdin; the last id of a line is the anchor.
#include <iostream>
#include <sstream>

#include "arg.h"
#include "speculative.h"

int main(int argc, char** argv) {
    common_params settings;
    if (!common_params_parse(argc, argv, settings, LLAMA_EXAMPLE_SPECULATIVE)) return 1;
    llama_backend_init();
    for (std::string line; std::getline(std::cin, line);) {
        llama_tokens past, draft;
        std::istringstream ids(line);
        for (llama_token id; ids >> id;) past.push_back(id);
        const llama_token anchor = past.back();
        past.pop_back();

        common_params own = settings;
        const auto target = common_init_from_params(own);
        common_params drafting = common_base_params_to_speculative(own);
        const auto drafter = common_speculative_init_from_params(drafting, target->model(), target->context());
        own.speculative.draft.ctx_tgt = target->context(), own.speculative.draft.ctx_dft = drafter->context();
        const common_speculative_ptr speculation(common_speculative_init(own.speculative, 1));

        common_batch batch(target->context());
        for (size_t position = 0; position < past.size(); ++position) batch.add(past[position], position, 0, false);
        if (!speculation || llama_process(target->context(), LLAMA_PROCESS_TYPE_DECODE, batch.get())) return 1;
        if (!common_speculative_process(speculation.get(), batch)) return 1;
        common_speculative_begin(speculation.get(), 0, past);
        common_speculative_get_draft_params(speculation.get(), 0) = {true, -1, llama_pos(past.size()), anchor, &past, &draft};
        common_speculative_draft(speculation.get());

        std::cout << "draft:";
        for (llama_token id : draft) std::cout << ' ' << id;
        std::cout << std::endl;
    }
}
