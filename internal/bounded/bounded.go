// Package bounded reads files and HTTP answers whose size someone else decides. It builds everywhere.
package bounded

import (
	"fmt"
	"io"
	"net/http"
	"os"
)

const (
	// maxFile is far above any key, token or bundle of certificates.
	maxFile = 1 << 20
	// MaxAnswer is for the servers that an operator configures, none of which is asked for much.
	MaxAnswer = 16 << 20
)

// File returns a file of keys or certificates, which a slip may make a disk or a device.
func File(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	text, err := io.ReadAll(io.LimitReader(file, maxFile+1))
	if len(text) > maxFile {
		return nil, fmt.Errorf("%s is too large: name a file of at most %d MiB", path, maxFile>>20)
	}
	return text, err
}

// Transport is for libraries that read an answer whole. Reading past Max bytes fails with an *http.MaxBytesError.
type Transport struct {
	http.RoundTripper
	Max int64
}

// RoundTrip implements http.RoundTripper.
func (t Transport) RoundTrip(request *http.Request) (*http.Response, error) {
	response, err := t.RoundTripper.RoundTrip(request)
	if err == nil {
		response.Body = http.MaxBytesReader(nil, response.Body, t.Max)
	}
	return response, err
}
