package bounded

import (
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"testing"
)

func TestFile(t *testing.T) {
	path := filepath.Join(t.TempDir(), "key")
	for size, fits := range map[int]bool{maxFile: true, maxFile + 1: false} {
		if err := os.WriteFile(path, make([]byte, size), 0o600); err != nil {
			t.Fatal(err)
		}
		if text, err := File(path); (err == nil) != fits || fits && len(text) != size {
			t.Errorf("of %d bytes come %d and %v", size, len(text), err)
		}
	}
}

func TestEndlessAnswer(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		for err := error(nil); err == nil; {
			_, err = w.Write(make([]byte, 1<<16))
		}
	}))
	defer server.Close()
	client := http.Client{Transport: Transport{server.Client().Transport, 2 << 20}}
	response, err := client.Get(server.URL)
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	if read, err := io.Copy(io.Discard, response.Body); read != 2<<20 || !errors.As(err, new(*http.MaxBytesError)) {
		t.Errorf("got %d bytes and %v", read, err)
	}
}
