package duplex

import (
	"errors"
	"io"
	"sync/atomic"
	"syscall"
)

// LetFinish wraps the stream to a server that hangs up as soon as it has written its answer, while a slow client still
// sends pings. What the server no longer takes is dropped without an error, so that a copy in both directions goes on
// until the client has the whole answer. After Close, all errors show again.
func LetFinish(server io.ReadWriteCloser) io.ReadWriteCloser { return &finishing{server: server} }

type finishing struct {
	server io.ReadWriteCloser
	closed atomic.Bool
}

func (f *finishing) Read(buffer []byte) (int, error) {
	n, err := f.server.Read(buffer)
	// That is how the answer ends if the server has left a ping unread.
	if errors.Is(err, syscall.ECONNRESET) && !f.closed.Load() {
		err = io.EOF
	}
	return n, err
}

func (f *finishing) Write(data []byte) (int, error) {
	if n, err := f.server.Write(data); f.closed.Load() {
		return n, err
	}
	return len(data), nil
}

// CloseWrite does not fail for a server that has hung up.
func (f *finishing) CloseWrite() error {
	half, ok := f.server.(interface{ CloseWrite() error })
	if !ok {
		return f.Close()
	}
	_ = half.CloseWrite()
	return nil
}

func (f *finishing) Close() error {
	f.closed.Store(true)
	return f.server.Close()
}
