"""Whether LangChain and LlamaIndex answer a question over a folder of documents, with one `infermux serve`.

It needs a running server with a chat model and an embedder, and: pip install langchain-openai numpy
langchain-text-splitters llama-index-core llama-index-embeddings-openai-like llama-index-llms-openai-like.
Some of those report usage, so cut them off the network.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import openai

DOCUMENTS = {
    "bakery.txt": "The bakery on Mill Street opens at six and sells rye bread.",
    "ferry.txt": "The ferry to the island is called the Marigold. It leaves the north pier twice a day.",
    "lighthouse.txt": "The lighthouse was built in 1887, and its lamp turns every nine seconds.",
}
QUESTION, SOURCE, ANSWER = "What is the ferry to the island called?", "ferry.txt", "Marigold"


def langchain(folder: Path, url: str, key: str, chat: str, embedder: str) -> tuple[str, str]:
    from langchain_core.documents import Document
    from langchain_core.vectorstores import InMemoryVectorStore
    from langchain_openai import ChatOpenAI, OpenAIEmbeddings
    from langchain_text_splitters import RecursiveCharacterTextSplitter

    documents = [Document(path.read_text(), metadata={"source": path.name}) for path in folder.iterdir()]
    store = InMemoryVectorStore.from_documents(
        RecursiveCharacterTextSplitter(chunk_size=800).split_documents(documents),
        OpenAIEmbeddings(model=embedder, base_url=url, api_key=key, check_embedding_ctx_length=False),
    )
    [found] = store.as_retriever(search_kwargs={"k": 1}).invoke(QUESTION)
    model = ChatOpenAI(model=chat, base_url=url, api_key=key, temperature=0, max_tokens=40)
    return found.metadata["source"], model.invoke(f"{found.page_content}\n\n{QUESTION}").text


def llamaindex(folder: Path, url: str, key: str, chat: str, embedder: str) -> tuple[str, str]:
    from llama_index.core import Settings, SimpleDirectoryReader, VectorStoreIndex
    from llama_index.embeddings.openai_like import OpenAILikeEmbedding
    from llama_index.llms.openai_like import OpenAILike

    server = {"api_base": url, "api_key": key}
    Settings.embed_model = OpenAILikeEmbedding(model_name=embedder, **server)
    Settings.llm = OpenAILike(model=chat, is_chat_model=True, temperature=0, max_tokens=40, **server)
    Settings.chunk_size, Settings.chunk_overlap = 200, 20
    index = VectorStoreIndex.from_documents(SimpleDirectoryReader(folder).load_data())
    response = index.as_query_engine(similarity_top_k=1).query(QUESTION)
    return response.source_nodes[0].metadata["file_name"], str(response)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
    parser.add_argument("--api-key", default="unused")
    arguments = parser.parse_args()
    server = arguments.url, arguments.api_key
    models = {
        model.kind: model.id for model in openai.OpenAI(base_url=server[0], api_key=server[1]).models.list()
    }
    failed = False
    with tempfile.TemporaryDirectory() as folder:
        for name, text in DOCUMENTS.items():
            Path(folder, name).write_text(text)
        for client in (langchain, llamaindex):
            source, answer = client(Path(folder), *server, models["chat"], models["embedder"])
            is_right = source == SOURCE and ANSWER in answer
            print(f"{client.__name__}: {'right' if is_right else 'WRONG'}, from {source}: {answer!r}")
            failed |= not is_right
    sys.exit(failed)


if __name__ == "__main__":
    main()
