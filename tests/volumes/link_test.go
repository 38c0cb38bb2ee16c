//go:build linux

package volumes

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"io"
	"log"
	"net/netip"
	"os"
	"time"

	"github.com/berth/berth/components/link"
	"github.com/berth/berth/tests/internal/rig"
)

const (
	// linkVariable makes the test binary one end of a link: it holds an address to listen on, or a ticket to dial.
	linkVariable = "BERTH_TEST_LINK"
	linkBytes    = 256 << 20
)

// measureLink returns the throughput of one stream of a link, in the direction of a volume's writes and of its reads.
func measureLink(a appliance, machine *rig.Host) (figures map[string]float64) {
	server := a.Command(os.Args[0])
	server.Env = append(server.Env, linkVariable+"="+a.address+":0")
	output, err := server.StdoutPipe()
	rig.Check(a.T, err)
	a.Start(server)
	defer func() { _, _ = server.Process.Kill(), server.Wait() }()
	ticket, err := bufio.NewReader(output).ReadString('\n')
	rig.Check(a.T, err)
	client := machine.Command(os.Args[0])
	client.Env = append(client.Env, linkVariable+"="+ticket)
	rig.Check(a.T, json.Unmarshal([]byte(machine.Output(client)), &figures))
	return figures
}

func runLink(role string) {
	address, notAddress := netip.ParseAddrPort(role)
	end, err := link.Open(link.Options{Listen: address})
	if err == nil && notAddress == nil {
		err = serveLink(end)
	} else if err == nil {
		err = dialLink(end, role)
	}
	if err != nil {
		log.Fatal(err)
	}
}

func serveLink(end *link.Node) error {
	listener, err := end.Listen("bench")
	if err = cmp.Or(err, json.NewEncoder(os.Stdout).Encode(end.Ticket())); err != nil {
		return err
	}
	conn, err := listener.Accept()
	if err != nil {
		return err
	}
	// It waits to be ended, which leaves the last bytes time to arrive.
	return cmp.Or(receive(conn), send(conn), receive(conn))
}

func dialLink(end *link.Node, ticketJSON string) error {
	var ticket link.Ticket
	if err := json.Unmarshal([]byte(ticketJSON), &ticket); err != nil {
		return err
	}
	conn, err := end.Dial(context.Background(), ticket, "bench")
	if err != nil {
		return err
	}
	// The answer begins when all has arrived.
	in, began := bufio.NewReader(conn), time.Now()
	errSend := send(conn)
	_, err = in.Peek(1)
	turned := time.Now()
	if err := cmp.Or(errSend, err, receive(in)); err != nil {
		return err
	}
	return json.NewEncoder(os.Stdout).Encode(map[string]float64{
		"write-MB/s": linkBytes / 1e6 / turned.Sub(began).Seconds(), "read-MB/s": linkBytes / 1e6 / time.Since(turned).Seconds(),
	})
}

func send(to io.Writer) error { return inPieces(to.Write) }
func receive(from io.Reader) error {
	return inPieces(func(piece []byte) (int, error) { return io.ReadFull(from, piece) })
}

func inPieces(move func([]byte) (int, error)) (err error) {
	for piece, left := make([]byte, 1<<20), linkBytes; left > 0 && err == nil; left -= len(piece) {
		_, err = move(piece)
	}
	return err
}
