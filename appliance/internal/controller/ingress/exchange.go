//go:build linux

package ingress

import (
	"errors"
	"io"
	"net/http"
	"os"
	"sync"
	"time"

	"github.com/berth/berth/appliance/internal/controller/ingress/routes"
)

// stallTimeout is how long a visitor may leave an upload or an answer where it is. Either may take any time in all.
const stallTimeout = 2 * time.Minute

// An exchange is one request's two directions, each with a deadline while it waits for the visitor.
type exchange struct {
	http.ResponseWriter
	io.Reader
	timeout time.Duration
	// resting lets the visitor send nothing for as long as it likes.
	resting bool

	mu sync.Mutex
	// control is nil after the handler, which the transport's last read may outlast.
	control *http.ResponseController
}

func (v *exchange) set(deadline func(*http.ResponseController, time.Time) error, at time.Time) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.control != nil {
		_ = deadline(v.control, at) // the connection has ended
	}
}

func (v *exchange) Read(p []byte) (int, error) {
	if v.resting {
		return v.Reader.Read(p)
	}
	v.set((*http.ResponseController).SetReadDeadline, time.Now().Add(v.timeout))
	n, err := v.Reader.Read(p)
	if !errors.Is(err, os.ErrDeadlineExceeded) {
		v.set((*http.ResponseController).SetReadDeadline, time.Time{})
	}
	return n, err
}

// WriteHeader scrubs the 1xx answers, which ReverseProxy passes on without ModifyResponse.
func (v *exchange) WriteHeader(status int) {
	if status < http.StatusOK {
		routes.ScrubResponse(v.Header())
	}
	v.ResponseWriter.WriteHeader(status)
}

func (v *exchange) Write(p []byte) (int, error) {
	v.set((*http.ResponseController).SetWriteDeadline, time.Now().Add(v.timeout))
	defer v.set((*http.ResponseController).SetWriteDeadline, time.Time{})
	return v.ResponseWriter.Write(p)
}

func (v *exchange) FlushError() error {
	v.set((*http.ResponseController).SetWriteDeadline, time.Now().Add(v.timeout))
	defer v.set((*http.ResponseController).SetWriteDeadline, time.Time{})
	return http.NewResponseController(v.ResponseWriter).Flush()
}

func (v *exchange) Unwrap() http.ResponseWriter { return v.ResponseWriter }

func (v *exchange) end() {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.control = nil
}
