from ddpipe.services.environment import redact


def test_secrets_from_the_environment_and_logins_in_addresses_are_hidden(monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wJalrXUtn")
    monkeypatch.setenv("PREFECT_API_AUTH_STRING", "ann:open-sesame")
    monkeypatch.setenv("DDPIPE_WEBHOOK_URL", "https://chat.example/T123/B456")
    text = "wJalrXUtn open-sesame https://chat.example/T123/B456 postgresql://ann:p@ss@db/runs"
    assert redact(text) == "*** *** *** postgresql://db/runs"


def test_ordinary_text_is_left_alone(monkeypatch):
    monkeypatch.setenv("USE_TOKEN", "1")
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "disabled")
    text = "step 1 is disabled; see s3://bucket/ann@home/file or write to ann@mail.example"
    assert redact(text) == text
