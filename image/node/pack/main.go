// Pack turns the static program on its standard input into an image archive: pack NAME GOARCH <PROGRAM >ARCHIVE
package main

import (
	"io"
	"log"
	"os"

	"github.com/berth/berth/components/oci"
)

func main() {
	log.SetFlags(0)
	if len(os.Args) != 3 {
		log.Fatal("usage: pack NAME GOARCH <PROGRAM >ARCHIVE")
	}
	program, err := io.ReadAll(os.Stdin)
	if err != nil {
		log.Fatalf("read the program: %v", err)
	}
	if err := oci.Write(os.Stdout, os.Args[1], os.Args[2], program); err != nil {
		log.Fatal(err)
	}
}
