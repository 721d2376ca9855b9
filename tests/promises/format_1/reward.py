def parity(response, problem):
    return float(sum(response.encode()) % 2)
