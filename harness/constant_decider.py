"""A stub model for benchmarks. It is in its own module, so that Ray workers can import it."""

from compass.contract.response import build_response


class ConstantDecider:
    """Gives every request the response of the first, whose options are equally likely."""

    name = "compass-1.2.0"

    def __init__(self, settings):
        pass

    def answer_each(self, requests):
        response = None
        for request in requests:
            if response is None:
                scores = {name: [0.0] * len(q.options) for name, q in request.questions.items()}
                response = build_response(request, self.name, scores, 20)
            yield response
