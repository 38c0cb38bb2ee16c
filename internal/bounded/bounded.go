// Package bounded reads files and HTTP answers whose size someone else decides. It builds everywhere.
package bounded

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"

	"github.com/dustin/go-humanize"
)

const (
	// maxFile is far above any key, token or bundle of certificates.
	maxFile = 1 << 20
	// MaxAnswer is for the servers that an operator configures, none of which is asked for much.
	MaxAnswer = 16 << 20
)

// File returns a file of keys or certificates, which a slip may make a disk or a device.
func File(path string) ([]byte, error) { return ReadFile(path, maxFile) }

// ReadFile is Read for a file, which may be a pipe.
func ReadFile(path string, limit int) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return Read(path, file, limit)
}

// Read returns all that r gives, or an error with its name if that is more than limit bytes.
func Read(name string, r io.Reader, limit int) ([]byte, error) {
	content, err := io.ReadAll(io.LimitReader(r, int64(limit)+1))
	if len(content) > limit {
		return nil, fmt.Errorf("%s is larger than %s, which is the limit", name, strings.Replace(humanize.IBytes(uint64(limit)), ".0", "", 1))
	}
	return content, err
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
