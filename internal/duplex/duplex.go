// Package duplex copies between two streams in both directions. It builds everywhere.
//
// The end of one direction is passed on with CloseWrite, which TCP connections, SSH channels and the link's streams have,
// so that the other direction can go on. A stream without that method is closed instead.
package duplex

import (
	"io"
	"sync"
)

// Join copies between two equal peers until both directions have ended or one fails, and then closes both streams.
func Join(a, b io.ReadWriteCloser) {
	closeBoth := func() { _, _ = a.Close(), b.Close() }
	pump := func(to, from io.ReadWriteCloser) {
		if _, err := io.Copy(to, from); err != nil || closeWrite(to) != nil {
			closeBoth()
		}
	}
	var back sync.WaitGroup
	back.Go(func() { pump(a, b) })
	pump(b, a)
	back.Wait()
	closeBoth()
}

// Relay sends a client's input to a server and the server's answer to output. It returns as soon as the answer has ended, so
// a client that never closes its side cannot keep the connection. The caller then closes both, which ends the copy of input.
func Relay(server io.ReadWriteCloser, input io.Reader, output io.Writer) {
	go func() {
		// If this fails, the server may still have sent an answer that the client must get.
		_, _ = io.Copy(server, input)
		_ = closeWrite(server)
	}()
	_, _ = io.Copy(output, server)
}

func closeWrite(stream io.Closer) error {
	if half, ok := stream.(interface{ CloseWrite() error }); ok {
		return half.CloseWrite()
	}
	return stream.Close()
}
