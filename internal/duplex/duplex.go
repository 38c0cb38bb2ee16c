// Package duplex copies between two streams in both directions. It builds everywhere.
//
// The end of one direction is passed on with CloseWrite, which TCP connections, SSH channels and the link's streams have,
// so that the other direction can go on. A stream without that method is closed instead.
package duplex

import (
	"errors"
	"io"
	"sync"
)

// Join copies between two equal peers until both directions have ended or one fails, and then closes both streams.
func Join(a, b io.ReadWriteCloser) {
	closeBoth := func() { _, _ = a.Close(), b.Close() }
	pump := func(to, from io.ReadWriteCloser) {
		if pour(to, from) != nil || closeWrite(to) != nil {
			closeBoth()
		}
	}
	var back sync.WaitGroup
	back.Go(func() { pump(a, b) })
	pump(b, a)
	back.Wait()
	closeBoth()
}

// pour copies until from ends. Its buffer grows while reads fill it, so a busy stream gets few and large writes,
// and the many quiet ones take little memory.
func pour(to io.Writer, from io.Reader) error {
	const smallest, largest = 16 << 10, 256 << 10
	for buffer := make([]byte, smallest); ; {
		n, err := from.Read(buffer)
		if n > 0 {
			if _, err := to.Write(buffer[:n]); err != nil {
				return err
			}
		}
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if n == len(buffer) && n < largest {
			buffer = make([]byte, 2*n)
		}
	}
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
