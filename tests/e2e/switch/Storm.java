import java.net.InetSocketAddress;
import java.net.ServerSocket;
import java.net.Socket;
import java.net.SocketAddress;
import java.nio.channels.SelectionKey;
import java.nio.channels.Selector;
import java.nio.channels.SocketChannel;
import sun.misc.Signal;

/** Usage: Storm server|client COUNT. See test_switch.py. */
public class Storm {
    static final InetSocketAddress SERVER = new InetSocketAddress("10.244.0.2", 8080);

    static String clientPort(SocketAddress ofServer, SocketAddress ofClient) {
        InetSocketAddress client = (InetSocketAddress) ofClient;
        if (!SERVER.equals(ofServer) || !client.getHostString().equals("10.244.0.3")) {
            throw new AssertionError(ofServer + " " + ofClient);
        }
        return String.valueOf(client.getPort());
    }

    static void serve(int count) throws Exception {
        try (ServerSocket listener = new ServerSocket(SERVER.getPort())) {
            System.out.println("ready");
            while (count-- > 0) {
                try (Socket socket = listener.accept()) {
                    String port = clientPort(socket.getLocalSocketAddress(), socket.getRemoteSocketAddress());
                    socket.getOutputStream().write(port.getBytes());
                }
            }
        }
    }

    /** Registers with the selector before it connects, as Netty does. */
    static Socket connectThroughSelector() throws Exception {
        SocketChannel channel = SocketChannel.open();
        try (Selector selector = Selector.open()) {
            channel.configureBlocking(false).register(selector, SelectionKey.OP_CONNECT);
            selector.selectNow();
            channel.connect(SERVER);
            do {
                selector.select();
            } while (!channel.finishConnect());
        }
        channel.configureBlocking(true);
        return channel.socket();
    }

    static void call(int count) throws Exception {
        while (count-- > 0) {
            try (Socket socket = count % 2 == 0 ? connectThroughSelector() : new Socket(SERVER.getAddress(), 8080)) {
                String answer = new String(socket.getInputStream().readAllBytes());
                if (!answer.equals(clientPort(socket.getRemoteSocketAddress(), socket.getLocalSocketAddress()))) {
                    throw new AssertionError(answer);
                }
            }
        }
    }

    public static void main(String[] arguments) throws Exception {
        Signal.handle(new Signal("USR1"), signal -> {});
        System.out.println("armed");
        int count = Integer.parseInt(arguments[1]);
        if (arguments[0].equals("server")) {
            serve(count);
        } else {
            call(count);
        }
    }
}
